"""Checks one model: reads its config and a device's memory on standard input, and writes how it would run there.

If it is refused, the answer is the reason, as a string.
"""

import sys
from contextlib import redirect_stdout

import msgspec

from engine.resources import DeviceMemory
from engine.types import EngineConfig, InvalidConfig, LoadError

if __name__ == "__main__":
    answer: object
    try:
        with redirect_stdout(sys.stderr):
            from engine.preflight import preflight

            answer = preflight(*msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[EngineConfig, DeviceMemory]))
    except (LoadError, InvalidConfig) as error:
        answer = str(error).encode(errors="replace").decode()
    sys.stdout.buffer.write(msgspec.json.encode(answer))

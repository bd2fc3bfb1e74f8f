"""Checks one model: reads its config and a device's memory on standard input, and writes how it would run there.

Given an adapter's name, source and revision in place of the memory, it checks that adapter of the model instead.
If it is refused, the answer is the reason, as a string.
"""

import sys
from contextlib import redirect_stdout

import msgspec

from engine.resources import DeviceMemory
from engine.types import EngineConfig, InvalidConfig, LoadError

Question = tuple[EngineConfig, DeviceMemory | tuple[str, str, str | None]]

if __name__ == "__main__":
    answer: object
    try:
        with redirect_stdout(sys.stderr):
            from engine.preflight import LoraBase, preflight

            config, of = msgspec.json.decode(sys.stdin.buffer.read(), type=Question)
            answer = preflight(config, of) if isinstance(of, DeviceMemory) else LoraBase(config).open(*of)
    except (LoadError, InvalidConfig) as error:
        answer = str(error).encode(errors="replace").decode()
    sys.stdout.buffer.write(msgspec.json.encode(answer))

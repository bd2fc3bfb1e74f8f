"""Reads an engine's config on standard input, and writes what serving it would take, or why it can't be served."""

import sys
from contextlib import redirect_stdout

import msgspec

from engine import EngineConfig, InvalidConfig, LoadError

if __name__ == "__main__":
    answer: object
    try:
        with redirect_stdout(sys.stderr):
            from engine.preflight import preflight

            answer = preflight(msgspec.json.decode(sys.stdin.buffer.read(), type=EngineConfig))
    except (LoadError, InvalidConfig) as error:
        answer = str(error).encode(errors="replace").decode()
    sys.stdout.buffer.write(msgspec.json.encode(answer))

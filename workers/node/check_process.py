"""Reads an engine's config and a device's room on standard input, and writes how it would be served, or why not."""

import sys
from contextlib import redirect_stdout

import msgspec

from engine import EngineConfig, InvalidConfig, LoadError
from engine.loader.sizing import Room

if __name__ == "__main__":
    answer: object
    try:
        with redirect_stdout(sys.stderr):
            from engine.loader.preflight import preflight

            answer = preflight(*msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[EngineConfig, Room]))
    except (LoadError, InvalidConfig) as error:
        answer = str(error).encode(errors="replace").decode()
    sys.stdout.buffer.write(msgspec.json.encode(answer))

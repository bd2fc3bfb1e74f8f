"""Formats log lines so that they name the request that they are about, and never quote its content."""

import logging
import traceback
from contextvars import ContextVar
from typing import Any

current_request: ContextVar[str] = ContextVar("current_request", default="")

# The messages of these errors name only files and code. Those of other errors may quote the value that caused them.
SAFE_TO_QUOTE = (OSError, MemoryError, ImportError, NameError, AttributeError, TypeError)


class Formatter(logging.Formatter):
    """Adds the current request's id to a line, and leaves out of a traceback any message that may quote a prompt."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        if (request_id := current_request.get()) not in record.message:
            record.message = f"{request_id}: {record.message}"
        return super().formatMessage(record)

    def formatException(self, ei: Any) -> str:
        error, chain = ei[1], []
        while error and error not in chain:
            chain.append(error)
            error = error.__cause__ or error.__context__
        return "\n".join(map(_describe, reversed(chain)))


def _describe(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    message = f": {error}" if isinstance(error, SAFE_TO_QUOTE) else ""
    return f"Traceback (most recent call last):\n{frames}{type(error).__qualname__}{message}"

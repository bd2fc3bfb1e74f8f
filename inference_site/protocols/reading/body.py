"""Reads bytes as a JSON object that can be stored and sent on: finite numbers, whole characters, bounded nesting."""

import json
from typing import Any

from django.conf import settings

from engine.types import InvalidRequest
from inference_site.common.errors import ApiError, Failure

MAX_DEPTH = 64
MAX_FIELDS = 256
MAX_DIGITS = 100


def read_body(raw: bytes) -> dict[str, Any]:
    """Returns the body's fields. Raises `InvalidRequest` for a bad field, and `ApiError` if it is no JSON object."""
    try:
        body = json.loads(raw, parse_int=_integer)
    except RecursionError:
        raise malformed(f"The body is nested more than {MAX_DEPTH} deep.") from None
    except ValueError as error:
        raise malformed(f"The body isn't valid JSON: {error}.") from None
    if not isinstance(body, dict) or len(body) > MAX_FIELDS:
        raise malformed(f"The body must be a JSON object of at most {MAX_FIELDS} fields.")
    for name, value in body.items():
        if problem := _problem(name, value):
            param = name[:100].encode(errors="backslashreplace").decode()
            raise InvalidRequest(f"{param} {problem}.", param)
    return body


def _integer(digits: str) -> int | float:
    """Parses an integer. An absurdly long one becomes infinite, and so is refused under its field's name."""
    return int(digits) if len(digits) <= MAX_DIGITS else float("inf")


def _problem(name: str, value: Any) -> str | None:
    """Returns why a field can't be stored, in words that follow its name, or None if it can."""
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for parent in level
            if type(parent) in (dict, list)
            for item in (parent.values() if type(parent) is dict else parent)
        ]
        if not level:
            break
    else:
        return f"is nested more than {MAX_DEPTH} deep"
    try:
        json.dumps([name, value], ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        return "holds half of a surrogate pair. Send whole characters"
    except ValueError:
        return "holds a number that is too large, or is not a number"
    return None


def malformed(message: str) -> ApiError:
    return ApiError(Failure(400, "invalid_json", message))


def too_large(limit: int, scope: str = "") -> ApiError:
    message = f"The body is larger than this server's limit of {limit} bytes{scope}."
    return ApiError(Failure(413, "request_too_large", message))


def too_large_a_file() -> ApiError:
    return too_large(settings.MAX_FILE_BYTES, " for a file")


def too_much_text() -> ApiError:
    return too_large(settings.MAX_TEXT_BYTES, " for everything but a chat's pictures and clips")

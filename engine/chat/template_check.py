"""Checks a chat template in a child process, with limits on time and memory.

A template is a program, and some of what it can call can't be interrupted.
"""

import json
import resource
from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from subprocess import CalledProcessError
from typing import Any

from engine.host.child import call_in_child
from engine.types.errors import InvalidConfig

MAX_SECONDS = 5  # of CPU time
MAX_BYTES = 2**30
TOO_COSTLY = f"chat_template needs more than {MAX_SECONDS} seconds or {MAX_BYTES >> 30} GiB for a chat of one line."


def check_template(source: str, variables: Mapping[str, Any] | None = None, *, must_render: bool = False) -> None:
    """Raises `InvalidConfig` if the template doesn't compile within the limits.

    Given its `variables`, it also renders a short chat within them. With `must_render`, the template may not refuse
    that chat.
    """
    if problem := _find_error_in_child(json.dumps([source, variables, must_render])):
        raise InvalidConfig(problem, "chat_template")


@lru_cache(maxsize=8)
def _find_error_in_child(arguments_json: str) -> str:
    """Runs `_find_error` in a child process. The arguments come as JSON so that they can be the cache's key."""
    try:
        return call_in_child(_find_error, *json.loads(arguments_json))
    except CalledProcessError as error:  # raised so that it isn't cached: the machine may have been short of memory
        raise InvalidConfig(TOO_COSTLY, "chat_template") from error


def _find_error(source: str, variables: dict[str, Any] | None, must_render: bool) -> str:
    """Returns what is wrong with the template, or "". It sets limits on its whole process, so call it in a child."""
    from engine.chat.template import compile_template  # only the child needs Jinja

    resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    try:
        template = compile_template(source)
    except InvalidConfig as error:
        return error.message
    except (RecursionError, SyntaxError, ValueError, MemoryError) as error:  # the limits of Python's own compiler
        return f"chat_template can't be compiled: {str(error) or type(error).__name__}"
    if variables is None:
        return ""
    failures = []
    for roles, content in product((["user"], ["system", "user"]), ("Hello", [{"type": "text", "text": "Hello"}])):
        messages = [{"role": role, "content": content} for role in roles]
        try:
            template.render(variables, messages=messages, tools=None, add_generation_prompt=True)
        except MemoryError:
            return TOO_COSTLY
        except Exception as error:  # a template can fail in any way
            failures.append(error)
        else:
            return ""
    return f"chat_template fails on a chat of one line: {failures[0]}" if must_render else ""

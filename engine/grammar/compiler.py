"""Compiles a grammar with llguidance to find its error. Child processes import this module, so it imports little."""

import threading
from concurrent.futures import ThreadPoolExecutor

STACK_BYTES = 2**23  # for the check; the engine compiles with twice as much


def find_error(grammar: str, *, first_mask: bool = False) -> str:
    """Returns llguidance's error message, or "". `first_mask` also computes a token mask, only to see that it ends."""
    from llguidance import LLMatcher, LLTokenizer

    if not (error := LLMatcher.validate_grammar(grammar)) and first_mask:
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
    return error


def find_error_on_small_stack(grammar: str) -> str:
    """Runs `find_error` with half the engine's stack. An overflow kills the process, so call this in a child."""
    threading.stack_size(STACK_BYTES)
    return ThreadPoolExecutor().submit(find_error, grammar, first_mask=True).result()

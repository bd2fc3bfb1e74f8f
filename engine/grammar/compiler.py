"""Asks llguidance for its objection to a grammar. As a script, it reads one and prints the other."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

STACK_BYTES = 2**23  # the engine compiles with twice as much


def objection_to(grammar: str) -> str:
    from llguidance import LLMatcher

    return LLMatcher.validate_grammar(grammar)


def _answer() -> None:
    from llguidance import LLMatcher, LLTokenizer

    grammar = sys.stdin.buffer.read().decode()
    sys.stdout.buffer.write((objection := objection_to(grammar)).encode())
    if not objection:
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()  # only to see that this ends


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    ThreadPoolExecutor().submit(_answer).result()  # an exception must fail the process, or silence would be a pass

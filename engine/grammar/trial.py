"""Finds out whether a request's grammar can be enforced, at no risk to the process that asks.

llguidance's compiler recurses along chains of rules with no limit, and can't be interrupted. So a grammar that could
overflow the stack, or take long, is tried in a process of its own.
"""

import hashlib
import signal
import subprocess
import threading
from contextlib import nullcontext
from dataclasses import replace

from engine.grammar import compiler
from engine.grammar.builder import refusal, write_grammar
from engine.host.child import call_in_child
from engine.host.lru import Cache
from engine.types.messages import Reply
from engine.types.structured import FIELD, StructuredOutputsParams

SAFE_CHARACTERS = 4096  # of a grammar whose rules we wrote ourselves
MAX_SECONDS = 10
PROCESSES = 2
REMEMBERED_BYTES = 2**22


class TrialInterrupted(RuntimeError):
    """The trial's process ended without a verdict, so the same grammar may pass another time."""


class GrammarTrials:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._objections: Cache[str] = Cache(REMEMBERED_BYTES)
        self._processes = threading.Semaphore(PROCESSES)

    def check(self, structure: StructuredOutputsParams | None, reply: Reply | None) -> None:
        """Raises `InvalidRequest` or `TrialInterrupted`. No engine should be given a grammar that hasn't passed."""
        if structure and (objection := self._objection(structure, None)):
            raise refusal(FIELD, objection)
        if not reply or not reply.functions or not (objection := self._objection(structure, reply)):
            return
        suspects = reply.functions
        while len(suspects) > 1:
            first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            suspects = first if self._objection(None, replace(reply, functions=first)) else second
        if own := self._objection(None, replace(reply, functions=suspects)):
            raise refusal(f"{suspects[0].field}.parameters", own)
        raise refusal("tools", objection)

    def _objection(self, structure: StructuredOutputsParams | None, reply: Reply | None) -> str:
        grammar = write_grammar(structure, reply)
        key = hashlib.sha256(grammar.encode()).digest()
        if (objection := self._objections.get(key)) is not None:
            return objection
        safe = len(grammar) <= SAFE_CHARACTERS and not (structure and structure.grammar)
        with nullcontext() if safe else self._processes:
            if (objection := self._objections.get(key)) is None:  # the rows of a batch arrive together, with one schema
                try:
                    objection = compiler.find_error(grammar) if safe else _compile_apart(grammar)
                except subprocess.TimeoutExpired as error:
                    reason = f"compiling it takes more than {MAX_SECONDS} seconds"
                    raise refusal("tools" if reply and reply.functions else FIELD, reason) from error
                self._objections.put(key, objection, len(objection))
        return objection


def _compile_apart(grammar: str) -> str:
    try:
        return call_in_child(compiler.find_error_on_small_stack, grammar, stderr=subprocess.PIPE, timeout=MAX_SECONDS)
    except subprocess.CalledProcessError as child:
        if child.returncode == -signal.SIGSEGV:  # the compiler overflowed its stack, as it will every time
            return "its rules or references are nested too deeply"
        said = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = signal.strsignal(-child.returncode) if child.returncode < 0 else said
    raise TrialInterrupted(f"The grammar's check was cut short ({cause}). The server may be short of memory.")

"""Checks that a request's grammar can be enforced, at no risk to the process that asks.

llguidance's compiler recurses along chains of rules with no limit, and can't be interrupted. So a grammar that could
overflow the stack, or take long, is compiled in a child process.
"""

import hashlib
import signal
import subprocess
import threading
from contextlib import nullcontext
from dataclasses import replace

from engine.grammar import compiler
from engine.grammar.builder import grammar_error, write_grammar
from engine.grammar.formats import FORMATS
from engine.grammar.functions import loosened
from engine.host.child import call_in_child
from engine.host.lru import Cache
from engine.types.errors import InvalidRequest
from engine.types.messages import Function, ReplyFormat
from engine.types.structured import FIELD, StructuredOutputsParams

SAFE_CHARACTERS = 4096  # a grammar of ours up to this long is compiled in this process
MAX_SECONDS = 10
MAX_LOOSENINGS = 8  # of single tools; after that, every tool that isn't strict takes any arguments
PROCESSES = 2
CACHE_BYTES = 2**22


class CheckInterrupted(RuntimeError):
    """The check's child process died without a result, so the same grammar may pass another time."""


class GrammarChecker:
    """Checks grammars before an engine gets them, and caches the results. Safe to share between threads."""

    def __init__(self) -> None:
        self._errors: Cache[str] = Cache(CACHE_BYTES)
        self._processes = threading.Semaphore(PROCESSES)

    def check(self, structure: StructuredOutputsParams | None, reply: ReplyFormat | None) -> ReplyFormat | None:
        """Returns the reply's format once its grammar compiles, with tools that aren't strict loosened as needed.

        Raises `InvalidRequest`, naming the field at fault, or `CheckInterrupted`. No engine should be given a grammar
        that hasn't passed.
        """
        if structure and (error := self._find_error(structure, None)):
            raise grammar_error(FIELD, error)
        if not reply or not reply.functions:
            return reply
        form = FORMATS[reply.call_format]
        for _ in range(MAX_LOOSENINGS):
            try:
                if not (fault := self._find_fault(structure, reply)):
                    return reply
            except InvalidRequest:  # no one tool is at fault
                break
            function, refusal = fault
            if (looser := loosened(function, form)) is function:
                raise refusal
            reply = replace(reply, functions=tuple(looser if one is function else one for one in reply.functions))
        reply = replace(reply, functions=tuple(loosened(one, form, wholly=True) for one in reply.functions))
        if fault := self._find_fault(structure, reply):
            raise fault[1]
        return reply

    def _find_fault(
        self, structure: StructuredOutputsParams | None, reply: ReplyFormat
    ) -> tuple[Function, InvalidRequest] | None:
        """Returns the tool that keeps the grammar from compiling, with its refusal. Raises if it is no single one."""
        try:
            if not (error := self._find_error(structure, reply)):
                return None
        except InvalidRequest as refusal:
            for function in reply.functions:
                if refusal.param == f"{function.field}.parameters":  # its format can't write it
                    return function, refusal
            raise
        candidates = reply.functions  # bisected
        while len(candidates) > 1:
            first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
            candidates = first if self._find_error(None, replace(reply, functions=first)) else second
        if own_error := self._find_error(None, replace(reply, functions=candidates)):
            return candidates[0], grammar_error(f"{candidates[0].field}.parameters", own_error)
        raise grammar_error("tools", error)

    def _find_error(self, structure: StructuredOutputsParams | None, reply: ReplyFormat | None) -> str:
        """Returns the compiler's error for this grammar, or ""."""
        grammar = write_grammar(structure, reply)
        key = hashlib.sha256(grammar.encode()).digest()
        if (error := self._errors.get(key)) is not None:
            return error
        safe = len(grammar) <= SAFE_CHARACTERS and not (structure and structure.grammar)
        with nullcontext() if safe else self._processes:
            if (error := self._errors.get(key)) is None:  # the rows of a batch arrive together, with one schema
                try:
                    error = compiler.find_error(grammar) if safe else _find_error_in_child(grammar)
                except subprocess.TimeoutExpired as timeout:
                    reason = f"compiling it takes more than {MAX_SECONDS} seconds"
                    raise grammar_error("tools" if reply and reply.functions else FIELD, reason) from timeout
                self._errors.put(key, error, len(error))
        return error


def _find_error_in_child(grammar: str) -> str:
    try:
        return call_in_child(compiler.find_error_on_small_stack, grammar, stderr=subprocess.PIPE, timeout=MAX_SECONDS)
    except subprocess.CalledProcessError as child:
        if child.returncode == -signal.SIGSEGV:  # the compiler overflowed its stack, as it will every time
            return "its rules or references are nested too deeply"
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = signal.strsignal(-child.returncode) if child.returncode < 0 else last_line
    raise CheckInterrupted(f"The grammar's check was cut short ({cause}). The server may be short of memory.")

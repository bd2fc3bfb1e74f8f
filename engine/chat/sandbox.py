"""Jinja's sandbox with limits on time and arithmetic, so that a chat template can't hold its thread for ever."""

import time
from collections.abc import Sized
from typing import Any

from jinja2 import TemplateError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

RENDER_SECONDS = 10  # of the thread's CPU time, so a busy machine changes nothing
MAX_INTEGER_BITS = 2**12
MAX_REPEATED = 2**24  # characters or items, as in "-" * 80


class TimedContext(Context):
    """A Jinja context that carries the deadline of one rendering."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.deadline = time.thread_time() + RENDER_SECONDS


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    """A sandboxed environment that stops a rendering at its deadline, and refuses huge products and powers."""

    context_class = TimedContext
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, **options: Any) -> None:
        """Turns off evaluation at compile time, where there is no deadline. That takes both of these options."""
        super().__init__(optimized=False, finalize=pass_context(lambda context, value: value), **options)
        self.filters["check_deadline"] = _check_deadline

    def from_string(self, source: Any, *args: Any, **options: Any) -> Any:
        """Compiles a template in which every loop, macro and block begins by checking the deadline."""
        tree = self.parse(source)
        repeating: Any = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)
        for node in list(tree.find_all(repeating)):
            check = nodes.ExprStmt(nodes.Filter(nodes.Const(None), "check_deadline", [], [], None, None))
            node.body.insert(0, check.set_lineno(node.lineno).set_environment(self))
        return super().from_string(tree, *args, **options)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _is_too_large(operator, left, right):
            raise TemplateError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _is_too_large(operator: str, left: Any, right: Any) -> bool:
    match operator, left, right:
        case "**", int(), int():
            return (left.bit_length() - 1) * right > MAX_INTEGER_BITS
        case "*", int(), int():
            return left.bit_length() + right.bit_length() > MAX_INTEGER_BITS
        case ("*", Sized() as items, int(count)) | ("*", int(count), Sized() as items):
            return len(items) * count > MAX_REPEATED
    return False


@pass_context
def _check_deadline(context: TimedContext, _: None) -> None:
    if time.thread_time() > context.deadline:
        raise TimeoutError(f"it ran for more than {RENDER_SECONDS} seconds")

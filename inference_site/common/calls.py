"""What the layers under a view have found out about the API call in progress, so that its error can be counted."""

from contextvars import ContextVar
from dataclasses import dataclass

from inference_site.common.errors import Failure


@dataclass
class Call:
    """One call of the API. Every thread and task that works on it shares this object."""

    model_name: str = ""  # the registry's name for its model, and never a caller's text
    charged: bool = False  # whether its failure is a stored request's, and so has been counted with that
    failure: Failure | None = None  # that its caller was sent, as a response or within a stream


call_in_progress: ContextVar[Call] = ContextVar("call_in_progress")


def current_call() -> Call:
    """Returns the call in progress. Outside the API, it returns one that nothing will read."""
    return call_in_progress.get(Call())

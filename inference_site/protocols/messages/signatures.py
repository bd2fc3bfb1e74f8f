"""The signatures of thinking blocks. They prove nothing, since a caller may write the model's past turns as it likes.

Clients treat one as opaque and send it back, so it carries the thinking that a caller asked not to be shown.
"""

from base64 import b64decode, b64encode
from contextlib import suppress

SHOWN = "c2hvd24="  # some clients drop a block whose signature is empty
OMITTED = "b21pdHRlZDog"  # followed by the thinking, in base64


def sign(thinking: str, *, omitted: bool) -> str:
    return OMITTED + b64encode(thinking.encode()).decode() if omitted else SHOWN


def omitted_thinking(signature: str | None) -> str:
    """Returns the thinking that one of our signatures carries, or "" for any other."""
    if signature and signature.startswith(OMITTED):
        with suppress(ValueError):
            return b64decode(signature.removeprefix(OMITTED)).decode()
    return ""

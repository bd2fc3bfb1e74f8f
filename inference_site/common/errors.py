"""Why a request failed, in the form that is stored with it and sent to its caller."""

from msgspec import Struct

from engine.types import InvalidValue

NO_QUOTA = "insufficient_quota"  # both a code and a type


class Failure(Struct, frozen=True):
    """An error as a value, with the HTTP status, the code and the message that its caller gets."""

    status: int  # HTTP's
    code: str
    message: str
    param: str | None = None

    @property
    def is_ours(self) -> bool:
        """Whether the fault is the service's, and not the caller's."""
        return self.status >= 500

    @classmethod
    def of(cls, error: InvalidValue) -> "Failure":
        """Returns the 400 for a value that failed validation."""
        return cls(400, error.code, error.message, error.param)


class ApiError(Exception):
    """Raised to end a request with a `Failure`."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


INTERNAL = Failure(500, "internal_error", "The server failed on this request. Its log says why.")
NO_DATABASE = Failure(503, "database_unavailable", "The service can't use its database. Try again shortly.")
NO_STORAGE = Failure(503, "storage_unavailable", "The service's file storage is full or failing. Try again later.")
NO_SUCH_REQUEST = Failure(404, "request_not_found", "This key has no stored request with that id.")

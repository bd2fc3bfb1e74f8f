"""The errors that callers are meant to handle. Each message says what to change."""


class LoadError(Exception):
    """A model can't be loaded: it isn't there, access is denied, or it doesn't fit."""


class UnsupportedModel(LoadError):
    """A checkpoint that the engine can't serve correctly."""


class PrecisionError(LoadError):
    """A model's answers are wrong in this dtype. `retry_as` is the next to try, unless the user chose this one."""

    retry_as: str | None = None


class RankLost(RuntimeError):
    """A process of a split model has ended or frozen. The engine can't be used again."""


class InvalidValue(ValueError):
    """A caller's mistake in the field that `param` names."""

    def __init__(self, message: str, param: str, code: str = "invalid_value") -> None:
        super().__init__(message, param, code)
        self.message = message
        self.param = param
        self.code = code

    def __str__(self) -> str:
        return self.message


class InvalidConfig(InvalidValue):
    """An engine setting that can't be honoured."""


class InvalidRequest(InvalidValue):
    """A prompt or sampling setting that can't be honoured. Other requests are not affected."""


class BadMedia(ValueError):
    """A picture or clip that can't be fetched or read. The message continues a sentence that starts with its field."""

"""Reads vLLM's `pooler_config`, which overrides how a checkpoint says that it is pooled."""

from dataclasses import dataclass
from typing import Any

from engine.types.checks import Validator
from engine.types.errors import InvalidConfig
from engine.types.overrides import check_object
from engine.types.pooling import MAX_DIMENSIONS

PARAM = "pooler_config"
MODES = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}  # as vLLM and as sentence-transformers name them
ACTIVATION_NAMES = ("use_activation", "normalize", "activation", "softmax")  # the others are older

_check = Validator(InvalidConfig)


@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    """The operator's pooling settings. None leaves one to the checkpoint."""

    task: str | None = None
    mode: str | None = None
    use_activation: bool | None = None
    dimensions: int | None = None
    logit_mean: float = 0.0  # logits become (logit - mean) / sigma before their activation
    logit_sigma: float = 1.0

    @classmethod
    def read(cls, given: Any) -> "PoolerConfig":
        """Parses the setting, and refuses what it can't honour."""
        check_object(PARAM, given)
        rest = {name: value for name, value in given.items() if value is not None}

        def take(names: tuple[str, ...], check: Any, *bounds: Any) -> Any:
            values = {name: rest.pop(name) for name in names if name in rest}
            try:
                for name, value in values.items():
                    check(name, value, *bounds)
            except InvalidConfig as error:
                raise InvalidConfig(f"{PARAM}'s {error}", PARAM) from error
            if len(set(values.values())) > 1:
                raise InvalidConfig(f"{PARAM}'s {' and '.join(values)} disagree.", PARAM)
            return next(iter(values.values()), None)

        config = cls(
            task=take(("task",), _check.choice, ("embed", "classify", "score")),
            mode=MODES.get(take(("pooling_type", "seq_pooling_type"), _check.choice, MODES)),
            use_activation=take(ACTIVATION_NAMES, _check.boolean),
            dimensions=take(("dimensions",), _check.integer, 1, MAX_DIMENSIONS),
            logit_mean=take(("logit_mean", "logit_bias"), _check.number, -1e6, 1e6) or 0.0,
            logit_sigma=take(("logit_sigma",), _check.number, 1e-6, 1e6) or 1.0,
        )
        if others := [name for name, value in rest.items() if value is not False]:
            raise InvalidConfig(f"{PARAM}'s {min(others)} is not supported.", PARAM)
        return config

"""The metadata of a GGUF model's architecture, of which each key must be read, harmless or refused."""

from typing import Any

from engine.checkpoints.gguf.contents import REQUIRED, Contents

HARMLESS_KEYS = (
    *("vocab_size", "tensor_data_layout", "use_parallel_residual", "attention.layer_norm_epsilon"),
    *("expert_used_count", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
)


class Keys:
    """The keys of a model's architecture, without its name before them. It notes which have been read."""

    def __init__(self, contents: Contents, architecture: str) -> None:
        self.contents, self._prefix = contents, f"{architecture}."
        own = (key.removeprefix(self._prefix) for key in contents.metadata if key.startswith(self._prefix))
        self.unread = set(own).difference(HARMLESS_KEYS)

    def get(self, key: str, kind: type = int, default: Any = REQUIRED) -> Any:
        self.unread.discard(key)
        return self.contents.get(self._prefix + key, kind, default)

    def require(self, key: str, usual: Any, reason: str) -> None:
        """Raises `UnsupportedModel` unless a key is absent, or has its usual value."""
        if (value := self.get(key, type(usual), usual)) != usual:
            raise self.contents.refusal(f"{self._prefix}{key} is {value}, and {reason}")

    def refuse_unread(self) -> None:
        if self.unread:
            key = min(self.unread)[:100]
            advice = ". Give the model's rope_scaling in hf_overrides" if key.startswith("rope.scaling.") else ""
            raise self.contents.refusal(f"{self._prefix}{key} may change answers, and isn't supported{advice}")

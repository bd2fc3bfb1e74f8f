"""What the offline interface returns for a pooled model, under vLLM's names."""

from dataclasses import dataclass
from typing import Generic, TypeVar

Output = TypeVar("Output")


@dataclass
class EmbeddingOutput:
    """One text's vector."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    """One text's probability for each of the model's labels."""

    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    """One pair's score."""

    score: float


@dataclass
class PoolingRequestOutput(Generic[Output]):
    """A finished input: its tokens, and its result."""

    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True

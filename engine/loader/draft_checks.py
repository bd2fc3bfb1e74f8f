"""Refuses a checkpoint that can't be a draft model, or can't have one, by its config and tokenizer alone."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tokenizers import Tokenizer

from engine.checkpoints.checkpoint import Checkpoint
from engine.models.spec import NeedsTransformers, read_spec
from engine.types.config import EngineConfig
from engine.types.errors import InvalidConfig, LoadError, UnsupportedModel
from engine.types.speculation import PARAM

HEAD_KINDS = re.compile(r"eagle|medusa|mtp|speculator|dflash", re.IGNORECASE)
HEAD_KEYS = ("medusa_num_heads", "draft_vocab_size", "speculators_model_type", "eagle_config")
NO_HEADS = "It must be a whole language model: EAGLE, Medusa and MTP heads are not supported."
MOST_UNSHARED = 1024  # ordinary tokens at the end of one vocabulary, such as those that pad it


@contextmanager
def blaming_the_draft(config: EngineConfig) -> Iterator[None]:
    """Says of any refusal that it is about this draft model, and not about its target."""
    subject = f"{PARAM}'s draft model {config.model} can't be used."
    try:
        yield
    except InvalidConfig as error:
        raise InvalidConfig(f"{subject} {error}", PARAM) from error
    except LoadError as error:
        kind = UnsupportedModel if isinstance(error, UnsupportedModel) else LoadError
        raise kind(f"{subject} {error}") from error


def refuse_to_speculate(config: EngineConfig) -> None:
    """Raises `InvalidConfig` if the settings of a model with a recurrent state ask for draft tokens."""
    if config.speculative_config:
        raise InvalidConfig(
            f"{PARAM} must be unset for this model, whose recurrent state can't take a token back.", PARAM
        )


def check_architecture(checkpoint: Checkpoint) -> None:
    """Raises `UnsupportedModel` unless the checkpoint is a whole model that our own decoder runs."""
    config = checkpoint.config
    if HEAD_KINDS.search(f"{config.get('model_type')} {config.get('architectures')}") or config.keys() & HEAD_KEYS:
        raise UnsupportedModel(NO_HEADS)
    try:
        read_spec(config)
    except NeedsTransformers as error:
        raise UnsupportedModel(f"{error} A draft model can't run on the Transformers backend.") from error


def check_vocabulary(draft: Checkpoint, target: Tokenizer) -> None:
    """Raises `UnsupportedModel` unless each id means the same to a draft model as to its target.

    Added tokens may differ, as they do between a text model and its vision model.
    """
    if not draft.has_tokenizer:
        raise UnsupportedModel(f"It has no tokenizer, so its vocabulary can't be compared. {NO_HEADS}")
    tokenizers = draft.load_tokenizer(), target
    added = {token for one in tokenizers for token in one.get_added_tokens_decoder()}
    ours, theirs = ({i: piece for piece, i in one.get_vocab().items() if i not in added} for one in tokenizers)
    advice = "Choose one with the same tokenizer as the model that it drafts for."
    if (token := min((i for i in ours.keys() & theirs.keys() if ours[i] != theirs[i]), default=None)) is not None:
        difference = f"token {token} is {ours[token]!r}, and the model's is {theirs[token]!r}"
        raise UnsupportedModel(f"Its vocabulary differs: {difference}. {advice}")
    if len(ours.keys() ^ theirs.keys()) > MOST_UNSHARED:
        difference = f"it has {len(ours)} ordinary tokens, and the model has {len(theirs)}"
        raise UnsupportedModel(f"Its vocabulary differs: {difference}. {advice}")

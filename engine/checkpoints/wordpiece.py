"""Builds BERT's tokenizer for a checkpoint that is older than tokenizer.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import BertWordPieceTokenizer, Tokenizer

from engine.types.errors import UnsupportedModel

VOCABULARY = "vocab.txt"
CLASSES = ("BertTokenizer", "BertTokenizerFast")  # other classes have such a file too, and split words in other ways


def load_wordpiece(path: Path, config: Mapping[str, Any], named_tokens: Mapping[str, str]) -> Tokenizer:
    """Returns the tokenizer of a vocab.txt, with the settings of its tokenizer_config.json."""
    if config.get("do_basic_tokenize") is False or config.get("never_split"):
        raise UnsupportedModel("do_basic_tokenize and never_split are not supported without a tokenizer.json.")
    roles = [f"{role}_token" for role in ("unk", "sep", "cls", "pad", "mask")]
    try:
        built = BertWordPieceTokenizer(
            str(path),
            lowercase=config.get("do_lower_case", True),
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            **{role: named_tokens[role] for role in roles if role in named_tokens},
        )
    except Exception as error:  # the library raises nothing narrower
        raise UnsupportedModel(f"{VOCABULARY} can't be read: {error}") from error
    return Tokenizer.from_str(built.to_str())

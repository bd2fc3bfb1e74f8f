"""Rebuilds a model's original tokenizer from a GGUF file's vocabulary: byte-level BPE, or SentencePiece."""

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from engine.checkpoints.gguf.contents import Contents

KEY = "tokenizer.ggml."
SPACE = "▁"
MAX_PIECE = 256  # characters of a SentencePiece token that merges can make
NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one EOS token, where the original lists several. These end an answer wherever they are control tokens.
END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "</s>"),
    *("<end_of_turn>", "<|return|>", "<|call|>"),
)
MARKER = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>")  # how chat formats spell their control tokens
UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # Phi-3's other control tokens swallow the spaces that follow them
UNSUPPORTED = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces")
ADVICE = "Set tokenizer to the original model's hub id or folder"


class Kind(IntEnum):
    """GGUF's types of token."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Splitting:
    """How a family cuts text into words before BPE. A file gives only its name."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # whether a word that is a token is taken without merging
    composes: bool = False  # whether text is first normalised to NFC, unless the file says
    adds_bos: bool = False  # likewise


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_ENDINGS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?"
_O200K = rf"{_CASED}|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_SPACES}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": Splitting((_GPT2,)),
        "smollm starcoder refact": Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
        "smaug-bpe dbrx": Splitting((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": Splitting((_QWEN2,), composes=True),
        "tekken pixtral": Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
        "gpt-4o": Splitting((_O200K,), whole_words=True),
        "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    }.items()
    for name in names.split()
}


def read_tokenizer(contents: Contents) -> Tokenizer:
    """Builds the tokenizer. Raises `UnsupportedModel` for one that we couldn't make equal to the original."""
    if (model := contents.get(KEY + "model", str, "none")) not in ("gpt2", "llama"):
        raise contents.refusal(f"the tokenizer {model[:100]!r} isn't read, as gpt2 and llama are. {ADVICE}")
    for key in UNSUPPORTED:
        if contents.get(KEY + key, bool, False):
            raise contents.refusal(f"{KEY}{key} isn't supported. {ADVICE}")
    tokens, kinds = _read_tokens(contents)
    if len(ids := {token: number for number, token in enumerate(tokens)}) < len(tokens):
        raise contents.refusal(f"its vocabulary has a token twice. {ADVICE}")
    tokenizer, adds_bos = (
        _byte_level(contents, ids) if model == "gpt2" else (_sentencepiece(contents, ids, kinds), True)
    )
    strips = model == "llama" and contents.get("general.architecture", str) == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                token, special=kind != Kind.USER_DEFINED, normalized=False, rstrip=strips and token not in UNSTRIPPED
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        ]
    )
    bos, eos = (_token_id(contents, name, len(tokens)) for name in ("bos", "eos"))
    added = {  # under names of our own, since a template can't quote every token
        name: number
        for name, number, usual in (("bos", bos, adds_bos), ("eos", eos, False))
        if contents.get(f"{KEY}add_{name}_token", bool, usual) and number is not None
    }
    if added:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[part for part in ("bos", "$A", "eos") if part in (*added, "$A")],
            special_tokens=[{"id": name, "ids": [one], "tokens": [tokens[one]]} for name, one in added.items()],
        )
    return tokenizer


def read_tokenizer_config(contents: Contents) -> dict[str, Any]:
    """Returns what the model's tokenizer_config.json would hold: its named tokens and its chat template."""
    tokens, _ = _read_tokens(contents)
    ids = {name: _token_id(contents, key, len(tokens)) for name, key in NAMED.items()}
    named = {name: tokens[number] for name, number in ids.items() if number is not None}
    return named | {"chat_template": contents.get("tokenizer.chat_template", str, None)}


def read_end_ids(contents: Contents) -> list[int]:
    """Returns the ids of the tokens that end an answer."""
    tokens, kinds = _read_tokens(contents)
    named = (_token_id(contents, name, len(tokens)) for name in ("eos", "eot", "eom"))
    ends = set(END_TOKENS) - ({"<|end|>"} if "<|return|>" in tokens else set())  # with which gpt-oss ends its thinking
    usual = (number for number, kind in enumerate(kinds) if kind == Kind.CONTROL and tokens[number] in ends)
    return sorted({number for number in (*named, *usual) if number is not None})


def _read_tokens(contents: Contents) -> tuple[list[str], list[int]]:
    """Returns the tokens and their kinds, without those at the end that only pad the embedding matrix."""
    tokens = contents.strings(KEY + "tokens", [])
    kinds = contents.numbers(KEY + "token_type", len(tokens), [Kind.NORMAL] * len(tokens))
    while kinds and (kinds[-1] == Kind.UNUSED or tokens[-1] == f"[PAD{len(tokens) - 1}]"):
        del tokens[-1], kinds[-1]
    # Older converters left markers unmarked. Then they wouldn't end an answer, and a user could type them.
    in_use = {*END_TOKENS, *MARKER.findall(contents.get("tokenizer.chat_template", str, ""))}
    for number, token in enumerate(tokens):
        if (kinds[number] == Kind.USER_DEFINED or token in in_use) and MARKER.fullmatch(token):
            kinds[number] = Kind.CONTROL
    return tokens, kinds


def _token_id(contents: Contents, name: str, count: int) -> int | None:
    """Returns the id of a named token. Some files mark an absent one with an id that no token has."""
    number = contents.get(f"{KEY}{name}_token_id", int, -1)
    return number if 0 <= number < count else None


def _byte_level(contents: Contents, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Returns a byte-level BPE tokenizer, and whether its family begins a text with BOS."""
    if (splitting := SPLITTINGS.get(name := contents.get(KEY + "pre", str, "default"))) is None:
        raise contents.refusal(f"the pre-tokenizer {name[:100]!r} isn't among {', '.join(SPLITTINGS)}. {ADVICE}")
    merges = [merge.partition(" ")[::2] for merge in contents.strings(KEY + "merges")]
    if not all(left in ids and right in ids and left + right in ids for left, right in merges):
        raise contents.refusal(f"a merge has a token that its vocabulary lacks. {ADVICE}")
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    if contents.get(KEY + "normalizer.nfc", bool, splitting.composes):
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def _sentencepiece(contents: Contents, ids: dict[str, int], kinds: list[int]) -> Tokenizer:
    """Returns a SentencePiece tokenizer, as transformers builds Llama's."""
    scores = contents.numbers(KEY + "scores", len(contents.strings(KEY + "tokens")))
    pieces = {token: scores[number] for token, number in ids.items() if kinds[number] == Kind.NORMAL}
    if len(set(pieces.values())) == 1:
        # The converter had no scores. Pieces are numbered by rank, but Llama's and Mistral's runs of spaces rank last.
        pieces = {piece: -ids[piece] if piece.strip(SPACE) else -len(ids) for piece in pieces}
    named = _token_id(contents, "unknown", len(ids))
    unknown = next((token for token, number in ids.items() if kinds[number] == Kind.UNKNOWN or number == named), None)
    tokenizer = Tokenizer(models.BPE(ids, _merges(pieces), unk_token=unknown, fuse_unk=True, byte_fallback=True))
    leading = contents.get(KEY + "add_space_prefix", bool, True)
    where = contents.get(KEY + "metaspace.prepend_scheme", str, "first") if leading else "never"
    if where not in ("first", "always", "never"):
        raise contents.refusal(f"{KEY}metaspace.prepend_scheme must be first, always or never")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=where, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(where != "never"))])
    return tokenizer


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Returns each way to join two pieces into a third, the best third first.

    Among equals, SentencePiece joins the leftmost pair, so a run grows from its left: the longer left piece goes first.
    """
    cuts = ((piece[:at], piece[at:]) for piece in scores if len(piece) <= MAX_PIECE for at in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in scores and right in scores]
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))

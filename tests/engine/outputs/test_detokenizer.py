import itertools
import random

import pytest
from tokenizers import Tokenizer, decoders, models

from engine import SamplingParams
from engine.grammar.vocabulary import Vocabulary
from engine.outputs.detokenizer import Detokenizer, TokenOutput
from tests.checkpoints import EOS, make_tokenizer

TOKENIZER = make_tokenizer()
DOT = TOKENIZER.token_to_id(".")


def run(written, tokenizer=TOKENIZER, **settings):
    """Returns the pieces of an answer in which the model writes this text, or these ids."""
    ids = tokenizer.encode(written).ids if isinstance(written, str) else written
    answer = Detokenizer(SamplingParams(**{"max_tokens": len(ids)} | settings), Vocabulary(tokenizer), [EOS])
    pieces = []
    for token in ids:
        pieces.append(answer.push(token))
        if pieces[-1].finish_reason:
            return pieces
    raise AssertionError("the answer never ended")


def joined(pieces):
    return "".join(piece.text for piece in pieces)


KEEP = {"include_stop_str_in_output": True}


@pytest.mark.parametrize(
    ("written", "settings", "text", "tokens", "reason", "stop_reason"),
    [
        ("Yes. one", {"stop_token_ids": [DOT]}, "Yes", 2, "stop", DOT),
        ("Yes. one", {"stop_token_ids": [DOT], **KEEP}, "Yes.", 2, "stop", DOT),
        ("Yes.", {"stop_token_ids": [DOT]}, "Yes", 2, "stop", DOT),
        (". one", {"stop_token_ids": [DOT]}, "", 1, "stop", DOT),
        (". one", {"stop_token_ids": [DOT], **KEEP}, ".", 1, "stop", DOT),
        ("Yes.", {"stop_token_ids": [DOT], "stop": "Yes!"}, "Yes", 2, "stop", DOT),
        ("Yes.", {"stop_token_ids": [DOT], "stop": "s.", **KEEP}, "Yes.", 2, "stop", DOT),
        ("Yes. one", {"stop_token_ids": [DOT], "ignore_eos": True}, "Yes", 2, "stop", DOT),
        ("Yes<|im_end|> one", {}, "Yes", 2, "stop", None),
        ("Yes<|im_end|> one", {"skip_special_tokens": False}, "Yes", 2, "stop", None),
        ("Yes<|im_end|> one", KEEP, "Yes<|im_end|>", 2, "stop", None),
        ("<|im_end|> one", {}, "", 1, "stop", None),
        ("Yes<|im_end|> one", {"ignore_eos": True}, "Yes one", 3, "length", None),
        ("Yes<|im_start|>", {"skip_special_tokens": False}, "Yes<|im_start|>", 2, "length", None),
        ("Yes<|im_start|> one", {"stop": "<|im_start|>"}, "Yes", 2, "stop", "<|im_start|>"),
        (" four five six seven", {"stop": "five six"}, " four ", 3, "stop", "five six"),
        (" four five six seven", {"stop": "five six", **KEEP}, " four five six", 3, "stop", "five six"),
        (" four five six", {"stop": "five six", "max_tokens": 2}, " four five", 2, "length", None),
        (" four five six", {"stop": "five six"}, " four ", 3, "stop", "five six"),
        (" one banana", {"stop": "ban"}, " one ", 2, "stop", "ban"),
        (" one banana", {"stop": "ban", **KEEP}, " one ban", 2, "stop", "ban"),
        (" one two one six", {"stop": "one", "min_tokens": 2}, " one two ", 3, "stop", "one"),
        (" one two six", {"stop": ["one", "one two!"], "min_tokens": 2}, " one two six", 3, "length", None),
        ("Yes🙂.", {"stop": "🙂"}, "Yes", 5, "stop", "🙂"),
        ("Yes🙂", {"max_tokens": 3}, "Yes\ufffd", 3, "length", None),
    ],
)
def test_how_an_answer_ends(written, settings, text, tokens, reason, stop_reason):
    pieces = run(written, **settings)
    assert (joined(pieces), len(pieces)) == (text, tokens)
    assert (pieces[-1].finish_reason, pieces[-1].stop_reason) == (reason, stop_reason)


def test_only_text_that_could_begin_a_stop_is_held_and_it_is_released_when_the_match_fails():
    pieces = run(" four five seven five six", stop="five six")
    assert [piece.text for piece in pieces] == [" four", " ", "five seven", " ", ""]


def test_several_stops_give_one_result_in_any_order():
    for stops in itertools.permutations(["nan", "ana", "an", "banana!"]):
        assert run(" banana", stop=list(stops))[-1] == TokenOutput(" b", "stop", "an")


def test_an_emoji_split_over_byte_tokens_arrives_whole():
    assert [piece.text for piece in run("🙂.")] == ["", "", "", "🙂", "."]
    assert b"".join(map(Vocabulary(TOKENIZER).spell, TOKENIZER.encode("🙂").ids)) == "🙂".encode()


def test_a_sentencepiece_answer_keeps_its_first_space_and_joins_its_bytes():
    pieces = ["<unk>", "<s>", "</s>", "▁Hi", "▁", "Ġ", "<0xC3>", "<0xA9>", "<0x0A>"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert [piece.text for piece in run([3, 4, 6, 7, 8, 5, 99], tokenizer)] == [" Hi", " ", "", "é", "\n", "Ġ", ""]


@pytest.mark.parametrize("seed", range(20))
def test_any_ids_join_to_the_tokenizers_own_text(smollm2_folder, seed):
    chooser = random.Random(seed)
    tokenizer = TOKENIZER if seed % 4 else Tokenizer.from_file(str(smollm2_folder / "tokenizer.json"))
    ids = [chooser.randrange(tokenizer.get_vocab_size()) for _ in range(400)]
    skip = seed < 10
    pieces = run(ids, tokenizer, ignore_eos=True, skip_special_tokens=skip)
    assert joined(pieces) == tokenizer.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("seed", range(200))
def test_random_stops_cut_where_a_search_of_the_whole_text_would(seed):
    chooser = random.Random(seed)
    ids = TOKENIZER.encode("".join(chooser.choices(["b", "an", "a", " ", " banana"], k=20))).ids
    stops = ["".join(chooser.choices("ban ", k=chooser.randint(2, 6))) for _ in range(3)]
    pieces = run(ids, stop=stops)
    for count in range(1, len(pieces)):
        written, sent = TOKENIZER.decode(ids[:count]), joined(pieces[:count])
        assert not any(stop in written for stop in stops)
        held = max(n for stop in stops for n in range(len(stop)) if written.endswith(stop[:n]))
        assert sent == written[: len(written) - held]
    written = TOKENIZER.decode(ids[: len(pieces)])
    starts = [written.index(stop) for stop in stops if stop in written]
    assert joined(pieces) == written[: min(starts, default=None)]
    assert pieces[-1].finish_reason == ("stop" if starts else "length")


@pytest.mark.parametrize(
    ("decoder", "spaced", "joined_up"),
    [(decoders.WordPiece(), " a <x> <y> a", " a <x><y> a"), (decoders.ByteLevel(), "a<x><y>a", "a<x><y>a")],
)
def test_spaces_between_special_tokens_are_the_decoders_unless_they_are_turned_off(decoder, spaced, joined_up):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    tokenizer.add_special_tokens(["<x>", "<y>"])
    tokenizer.decoder = decoder
    assert joined(run([0, 3, 4, 0], tokenizer, skip_special_tokens=False)) == spaced
    assert (
        joined(run([0, 3, 4, 0], tokenizer, skip_special_tokens=False, spaces_between_special_tokens=False))
        == joined_up
    )

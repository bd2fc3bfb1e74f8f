"""Tests a model's reply without the model: a test writes its tokens, and the real grammar and parser judge them."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from tokenizers import AddedToken

from engine import SamplingParams
from engine.chat.prompts import PromptBuilder
from engine.grammar.builder import is_constrained
from engine.grammar.checker import GrammarChecker
from engine.grammar.vocabulary import Vocabulary
from engine.outputs.detokenizer import Detokenizer
from engine.sampling.matchers import GrammarMatchers
from engine.types.info import ModelInfo
from engine.types.results import join_calls
from tests.checkpoints import EOS, make_tokenizer

SPECIAL_TOKENS = [
    *("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|call|>", "<|return|>", "<|eom|>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|turn>", "<turn|>", "<|tool_response>"),
    *("<seed:think>", "</seed:think>", "<seed:tool_call>", "</seed:tool_call>"),
    *("<seed:cot_budget_reflect>", "</seed:cot_budget_reflect>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<|message_model|>", "<|end_message|>", "<|content_text|>", "<|content_thinking|>"),
    *("<|content_invoke_tool_json|>", "｜DSML｜"),
]


class ReplyHarness:
    """A tiny tokenizer, with the real prompt builder, grammar matchers and parser over it."""

    def __init__(self, folder, special_tokens=()):
        self.tokenizer = make_tokenizer()
        self.tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "</arg_value>"])
        self.tokenizer.add_tokens(['{"', '"}', "}}", '": "', '", "', ">\n", "\n\n", "</parameter>", ".<"])
        self.tokenizer.add_special_tokens([AddedToken(token) for token in ("[TOOL_CALLS]", "[ARGS]", "<|python_tag|>")])
        self.tokenizer.add_special_tokens([AddedToken(token) for token in special_tokens])
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text("{}")
        (folder / "tokenizer_config.json").write_text('{"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}')
        self.vocabulary, self.size = Vocabulary(self.tokenizer), self.tokenizer.get_vocab_size()
        self.checker = GrammarChecker()
        self.matchers = GrammarMatchers(self.vocabulary, self.size, [EOS])
        sizes = {"vocab_size": self.size, "max_model_len": 2**20, "max_num_seqs": 1, "kv_cache_tokens": 0}
        facts = {"revision": None, "family": "llama", "device": "cpu", "eos_token_ids": (EOS,), "sampling_defaults": {}}
        self.builder = cache(lambda template: PromptBuilder(ModelInfo(folder=str(folder), **sizes, **facts), template))

    def reply(self, template, **options):
        """Returns the format of the reply to a one-line chat."""
        return self.builder(template).from_chat([{"role": "user", "content": "?"}], **options).reply

    def matcher(self, reply, structure):
        reply = self.checker.check(structure, reply)
        (matcher,) = self.matchers.start(structure, reply, [()])
        assert matcher.error is None
        return matcher

    def allowed(self, matcher):
        matcher.write_mask(words := np.zeros(-(-self.size // 32), np.int32))
        assert matcher.error is None
        return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")).tolist()

    def allows(self, reply, text, structure=None):
        """Returns whether the grammar allows this text as a whole reply."""
        matcher = self.matcher(reply, structure)
        for token in self.tokens(text):
            matcher.advance(token)
        return matcher.error is None

    def tokens(self, text):
        return [*self.tokenizer.encode(text).ids, EOS]

    def random_walk(self, reply, structure, seed, start=""):
        """Returns random tokens that the grammar allows, favouring those that open and close things."""
        chooser, matcher, tokens = random.Random(seed), self.matcher(reply, structure), self.tokens(start)[:-1]
        liked = {EOS, *self.tokenizer.encode('"}],\n\\').ids, *range(make_tokenizer_size(), self.size)}
        for token in tokens:
            matcher.advance(token)
        while EOS not in tokens[-1:] and len(tokens) < 3000:
            allowed = self.allowed(matcher)
            tokens.append(chooser.choice((chooser.random() < 0.6 and sorted(liked.intersection(allowed))) or allowed))
            matcher.advance(tokens[-1])
        return tokens

    def parse(self, reply, tokens, structure=None, **settings):
        """Returns a reply's reasoning, content, calls and pieces. It comes as token ids, or as text that is allowed."""
        if isinstance(tokens, str):
            assert not is_constrained(structure, reply) or self.allows(reply, tokens, structure)
            tokens = self.tokens(tokens)
        params = replace(SamplingParams(max_tokens=None, structured_outputs=structure), **settings)
        answer, pieces = Detokenizer(params, self.vocabulary, [EOS], reply), []
        for token in tokens:
            pieces.append(answer.push(token))
            if pieces[-1].finish_reason:
                break
        calls = [(call.name, call.arguments) for call in join_calls(c for piece in pieces for c in piece.calls)]
        return "".join(p.reasoning for p in pieces), "".join(p.text for p in pieces), calls, pieces


@cache
def make_tokenizer_size():
    return make_tokenizer().get_vocab_size()


@pytest.fixture(scope="session")
def harness(tmp_path_factory):
    return ReplyHarness(tmp_path_factory.mktemp("harness"))


@pytest.fixture(scope="session")
def special_harness(tmp_path_factory):
    """A harness whose vocabulary has the published templates' delimiters as special tokens."""
    return ReplyHarness(tmp_path_factory.mktemp("special"), SPECIAL_TOKENS)

"""The public module with which a service builds prompts and checks grammars. Loads a tokenizer and Jinja."""

from engine.chat.prompts import PromptBuilder
from engine.chat.truncation import Truncation, latest_turns
from engine.grammar.checker import CheckInterrupted, GrammarChecker
from engine.pooling.builder import PoolingBuilder

__all__ = ["CheckInterrupted", "GrammarChecker", "PoolingBuilder", "PromptBuilder", "Truncation", "latest_turns"]

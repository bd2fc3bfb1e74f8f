"""The public module with which a service builds prompts and checks grammars. Loads a tokenizer and Jinja."""

from engine.chat.prompts import PromptBuilder
from engine.grammar.trial import GrammarTrials, TrialInterrupted

__all__ = ["GrammarTrials", "PromptBuilder", "TrialInterrupted"]

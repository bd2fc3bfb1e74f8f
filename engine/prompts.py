"""What a service needs to turn a checked request into the engine's prompts, with a model's tokenizer and template."""

from engine.chat.prompts import PromptBuilder
from engine.grammar.trial import GrammarTrials, TrialInterrupted

__all__ = ["GrammarTrials", "PromptBuilder", "TrialInterrupted"]

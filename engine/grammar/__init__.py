"""The form of an answer: structured output, thinking and tool calls. Needs no torch.

`grammar.py` says what a model may write and `parser.py` takes it apart, both from the same `Reply`.
"""

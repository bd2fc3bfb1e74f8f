"""Grammars for structured outputs, thinking and tool calls, written for llguidance. Loads no torch.

`formats.py` describes each model's format. From it, `builder.py` writes the grammar of what a model may generate, and
`engine/outputs/reply_parser.py` parses what it did generate.
"""

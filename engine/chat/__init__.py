"""Turns a chat or a text into a prompt: chat templates, history rewrites, and tool and thinking format detection.

Start at `prompts.py`. Its `PromptBuilder` validates the messages (`messages.py`), adapts the tools to the template
(`tool_format.py`), rewrites what the template would drop (`normalizer.py`), renders (`renderer.py`) and tokenizes.
"""

"""Anthropic's Messages API. A body is translated to the chat that it stands for, so both give the same prompt."""

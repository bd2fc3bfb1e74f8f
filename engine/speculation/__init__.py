"""Speculative decoding: proposes draft tokens, and verifies them in the step that draws a sequence's next token."""

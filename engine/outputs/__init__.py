"""Turns sampled tokens into deltas: detokenizing, stop conditions, and the parsing of thinking and tool calls."""

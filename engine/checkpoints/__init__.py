"""Finds a checkpoint and reads its files: configs, the tokenizer and the weights."""

"""Finds a checkpoint and reads its files: configs, the vocabulary and the weights."""

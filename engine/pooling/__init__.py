"""Embeddings, reranking and classification: what a checkpoint asks for, its inputs, and its results."""

"""The routes whose answer is vectors: embeddings, reranking, scoring and classifying."""

"""GGUF files, read as checkpoints in transformers' format. The `gguf` package is imported only once one is opened."""

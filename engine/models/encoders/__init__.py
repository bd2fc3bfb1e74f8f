"""The models that turn packed inputs into hidden states, for pooling. None keeps anything from one step to the next."""

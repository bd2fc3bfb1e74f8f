"""The models that are served, and the replicas that run them."""

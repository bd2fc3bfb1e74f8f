"""The models that are served, the replicas that run them, and the nodes that those run on."""

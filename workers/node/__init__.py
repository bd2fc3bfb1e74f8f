"""A node, which keeps the replicas of its machine running and checks models."""

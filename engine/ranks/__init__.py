"""Tensor parallelism: rank 0 decides everything, and the other ranks run the forward passes that it broadcasts."""

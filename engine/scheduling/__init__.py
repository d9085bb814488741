"""The queue, the token budget, blocks and the prefix cache."""

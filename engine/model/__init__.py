"""From a spec and tensors to logits."""

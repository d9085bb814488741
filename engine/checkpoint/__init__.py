"""From a model's files to a spec and tensors."""

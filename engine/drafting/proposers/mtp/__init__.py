"""Drafts from a head for multi-token prediction (MTP): the layer in Qwen's checkpoints, or Gemma 4's assistant."""

"""Drafts from an EAGLE-3 head."""

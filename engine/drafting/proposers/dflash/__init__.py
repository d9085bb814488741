"""Drafts from a DFlash head."""

"""A rank's process: its Ray actor, and what it asks Ray for."""

"""Proves how each kind of head is wired, by its acceptance against that of the code that trained it."""

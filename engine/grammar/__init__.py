"""Grammars: what a request may say, compiled in the router and matched in the worker."""

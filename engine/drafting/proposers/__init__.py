"""The sources of drafts. `engine.drafting.registry` lists them."""

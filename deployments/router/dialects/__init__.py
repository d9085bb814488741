"""OpenAI's chat and completions: their requests become the engine's, and its outputs their replies."""

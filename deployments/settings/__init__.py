"""From what the user typed, as flags, `key=value` or YAML, to the typed configuration."""

"""The channel between processes, and the messages that routers and schedulers send on it."""

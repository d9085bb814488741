"""A replica's process: its loop, its links to routers and ranks, and its metrics."""

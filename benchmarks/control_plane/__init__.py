"""What the scheduler and a router cost when the worker costs nothing."""

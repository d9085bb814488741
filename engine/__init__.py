"""The engine: everything between token ids and kernels. Internal; it runs in one process without Ray."""

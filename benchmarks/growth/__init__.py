"""How the server's time and memory grow with a request, and what it costs to refuse one past a limit."""

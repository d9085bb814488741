"""Mixed traffic on a server whose workers are killed now and then, with every answer checked."""

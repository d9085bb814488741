"""`forerun bench`: times any OpenAI-compatible server."""

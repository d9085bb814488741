"""Real JSON schemas with valid and invalid documents, against forerun and against each library alone."""

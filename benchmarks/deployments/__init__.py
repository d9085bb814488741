"""Four command lines from real deployments, on small models of the same architectures, with their traffic."""

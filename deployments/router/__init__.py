"""The ingress's process: from HTTP requests to replicas, and from tokens back to replies."""

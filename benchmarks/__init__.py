"""Measurements of forerun against its peers and against the machine's limits."""

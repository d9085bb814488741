"""Regular languages: patterns, their intersections and complements, and their rules in a grammar."""

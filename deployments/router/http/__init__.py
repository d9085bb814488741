"""What every route shares: limits, keys, errors and streams."""

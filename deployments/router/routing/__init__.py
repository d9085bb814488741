"""Which replica gets a request, and where it goes when that replica is lost. None of it needs Ray."""

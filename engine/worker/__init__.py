"""One step: propose, forward, sample, commit."""

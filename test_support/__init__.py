"""What the tests and the benchmarks share: tiny models, engines and live servers. It is not installed."""

"""What the tests, the benchmarks and the training scripts share. It is not installed."""

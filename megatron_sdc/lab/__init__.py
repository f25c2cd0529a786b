"""What studies the product: CPU mode, the fault injector, the benchmark, campaigns and the demo."""

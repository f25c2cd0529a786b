"""Which checkpoints can be trusted. It imports no torch, so it runs on a login node."""

"""Decides which checkpoints can be trusted. Nothing here imports torch, so it runs on a login node."""

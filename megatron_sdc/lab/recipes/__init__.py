"""Builds Megatron-Bridge's own recipes offline, and counts what protection each of them gets."""

"""What Megatron's local layers lack for context and sequence parallelism. Only CPU mode uses it."""

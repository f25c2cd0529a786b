"""CPU mode, in which real Megatron trains over gloo."""

"""Megatron's side: adapters that implement `interfaces`, and the patches that call the core."""

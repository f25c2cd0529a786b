"""CPU stand-ins for the modules that Megatron takes from Transformer Engine. Only CPU mode uses them."""

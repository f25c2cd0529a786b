"""`megatron-sdc report`: one HTML page, and CSV. No training job imports this, and it needs no torch."""

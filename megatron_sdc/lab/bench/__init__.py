"""`megatron-sdc bench`: what protection costs, measured against plain steps of the same run."""

"""The manager of a protected run, and the step loop. Nothing here imports Megatron."""

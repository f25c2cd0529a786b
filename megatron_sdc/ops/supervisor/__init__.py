"""The supervisor, which restarts training inside a Slurm job."""

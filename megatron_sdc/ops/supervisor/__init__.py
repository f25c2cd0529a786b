"""The supervisors, which keep training going inside a Slurm job or a Kubernetes pod."""

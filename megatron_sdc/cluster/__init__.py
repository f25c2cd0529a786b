"""What acts on a verdict from outside the job. It imports no torch, so it runs on a login node."""

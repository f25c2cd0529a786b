"""The training state that the last good step left: its fingerprints, its snapshots and the way back to it."""

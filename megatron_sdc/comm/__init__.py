"""The checks' communication: who the peers are, the step's fused all-reduce, and transfers between peers."""

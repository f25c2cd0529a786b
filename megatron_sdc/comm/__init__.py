"""The checks' communication: groups, the step's one all-reduce, and transfers between peers."""

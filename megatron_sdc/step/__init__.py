"""A step as a transaction: compute, check, cross-examine, then keep it, redo it or stop."""

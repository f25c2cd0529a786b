"""From evidence to verdicts to actions. Pure Python: every rank runs it on the same input and agrees."""

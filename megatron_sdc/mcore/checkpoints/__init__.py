"""What goes around a trainer's loads and saves, and what a stop does to its checkpoints."""

"""The stored formats, each with its one writer and its one reader. Nothing here imports torch."""

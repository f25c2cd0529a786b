"""The model adapter, and one file for each model family."""

"""The optimizer adapter, and one file for each optimizer."""

"""Fault campaigns: many short training runs with a fault, each beside its clean twin."""

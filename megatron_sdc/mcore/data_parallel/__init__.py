"""One file for each kind of data parallelism."""

"""Tests of devices outside training: the preflight, and the replay of a job's evidence."""

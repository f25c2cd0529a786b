"""The operators' commands. A training job imports none of them, but for `--sdc-evidence`."""

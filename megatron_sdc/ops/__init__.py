"""The operators' commands. A training job imports none of this, unless it has `--sdc-evidence`."""

"""The `update` check. `spikes` is its main part, and `grad_norm` and `finite` guard every update."""

"""The `update` check. `spikes` is its main part; `grad_norm` and `finite` hold the two that guard every update."""

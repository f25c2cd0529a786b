"""`megatron-sdc selftest`: the kernels, the preflight and real Megatron jobs, on this machine's devices.

`command` goes through the `parts` and writes the report. It never touches a GPU, so that it outlives any
hang. Each part has `jobs` run programs in new processes: `probes`, `train`, and this package's own commands.
"""

"""The fault injector. It shares nothing with the checks, and they do not know that it exists.

`spec` reads a fault, `injector` decides when it strikes, and `patterns` what it does to a tensor. The
`*_sites` modules reach the tensors inside Megatron, and `callback` arms them for a training job.
"""

"""The kernels with which the checks read tensors: in Triton for a GPU, and in NumPy or Numba for a CPU."""

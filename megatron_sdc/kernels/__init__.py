"""The kernels with which the checks read tensors, each in one pass and without making the CPU wait.

| Module      | Result                                                  | Answers                            |
|-------------|---------------------------------------------------------|------------------------------------|
| fingerprint | A 64-bit hash of a tensor's bytes                       | Are two tensors bit-identical?     |
| sketch      | Sums and norms of interleaved buckets                   | Do they differ by rounding only?   |
| checksum    | Sums that add up when tensors are added                 | Did a reduction add up correctly?  |
| update_sums | Sums over tiles of the optimizer's masters and moments  | Did an update follow its formula?  |

Each of these modules is the entry point, and picks the implementation by the tensor's device. A GPU runs the
module's `_triton` companion, or torch's own operations for the sketch. A CPU runs NumPy or torch, or the
faster loops of numba_loops.py where compiled.py has switched them on. verification.py compiles the
Triton kernels at start-up, and compares their results with the CPU's.
"""

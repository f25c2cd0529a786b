"""Keeps a batch's attention mask as runs of equal words, which are few in any causal or document mask.

A mask has a byte for each pair of tokens: 64 MiB at a sequence of 8,192, of which the runs take 384 KiB. The
encoding is exact whatever the mask holds. A large mask is read in a thread, beside the microbatch's forward.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

from megatron_sdc.interfaces import Tree
from megatron_sdc.kernels.fingerprint import bytes_of

_RUNS = "runs of a mask"
# To read this much takes about as long as to hand it to a thread.
_MOST_BYTES_AT_ONCE = 1 << 20
_READ_ONLY = ("cuda", "to", "size", "dim", "numel", "__get__")
_encoder = ThreadPoolExecutor(1, thread_name_prefix="megatron_sdc masks")


class _BeingEncoded(Tensor):
    """A mask that a thread is reading. It can be uploaded at once, and what might change it waits."""

    encoding: Future[None]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        masks = [value for value in tree_leaves([args, kwargs]) if isinstance(value, cls)]
        with torch._C.DisableTorchFunctionSubclass():
            if getattr(func, "__name__", "") in _READ_ONLY:
                result = func(*args, **kwargs or {})
                # Another tensor on the host may share the mask's memory.
                if type(result) is not Tensor or not result.is_cpu:
                    return result
            for mask in masks:
                mask.encoding.result()
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def can_encode(mask: object) -> TypeGuard[Tensor]:
    return type(mask) is Tensor and mask.is_cpu and mask.numel() > 0


def is_encoded(mask: object) -> bool:
    return type(mask) is dict and _RUNS in mask


def encode(mask: Tensor, keep: Callable[[Tree], None]) -> tuple[Tensor, Future[None] | None]:
    """Has `keep` called with the runs. Returns the tensor to give the script, and any work under way."""
    data, form = bytes_of(mask).numpy(), (str(mask.dtype).removeprefix("torch."), list(mask.shape))

    def work() -> None:
        keep({_RUNS: (*form, *_runs(data))})

    if len(data) <= _MOST_BYTES_AT_ONCE:
        work()
        return mask, None
    served = mask.as_subclass(_BeingEncoded)
    served.encoding = _encoder.submit(work)
    return served, served.encoding


def decode(encoded: Tree) -> Tensor:
    dtype, shape, words, lengths = encoded[_RUNS]
    data = np.repeat(words, lengths)
    return torch.from_numpy(data.view(np.uint8)).view(getattr(torch, dtype)).view(shape)


def _runs(data: NDArray[np.uint8]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    words = data.view(f"i{math.gcd(len(data), 8)}")
    starts = np.concatenate([[0], np.flatnonzero(words[1:] != words[:-1]) + 1, [len(words)]])
    return words[starts[:-1]], starts[1:] - starts[:-1]

"""Tells the sites which microbatch of Megatron's schedule is running."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core.pipeline_parallel import schedules
from torch import Tensor

from megatron_sdc.checks.hooks import first_tensor
from megatron_sdc.lab.faults.injector import Site
from megatron_sdc.mcore.patch import patched


@contextlib.contextmanager
def armed(sites: Sequence[Site]) -> Iterator[None]:
    forward_step, backward_step = schedules.forward_step, schedules.backward_step
    numbers: dict[Tensor | None, int | None] = {}

    @contextlib.contextmanager
    def running(number: int | None) -> Iterator[None]:
        try:
            for site in sites:
                site.microbatch = number
            yield
        finally:
            for site in sites:
                site.microbatch = None

    def forward(*args: Any, **kwargs: Any) -> Any:
        index = kwargs.get("current_microbatch")
        with running(number := None if index is None else index + 1):
            results = forward_step(*args, **kwargs)
        if (output := first_tensor(results[0])) is not None and output.requires_grad:
            numbers[output] = number
        return results

    def backward(input_tensor: Any, output_tensor: Any, *args: Any, **kwargs: Any) -> Any:
        with running(numbers.pop(first_tensor(output_tensor), None)):
            return backward_step(input_tensor, output_tensor, *args, **kwargs)

    with patched(schedules, forward_step=forward, backward_step=backward):
        yield

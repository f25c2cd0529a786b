"""Sees a layer's calls from outside, where no hook would run: a CUDA graph takes the place of its forward."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from megatron_sdc.checks.hooks import first_tensor


@contextlib.contextmanager
def watching_calls(
    layer: nn.Module,
    before_forward: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None],
    before_backward: Callable[[Tensor], None],
) -> Iterator[None]:
    """Shows each call's arguments, and then its output's gradient, which may come after the context."""
    kind: Any = type(layer)
    call, is_inherited = kind.__call__, "__call__" not in vars(kind)

    def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is not layer:
            return call(module, *args, **kwargs)
        before_forward(module, args, kwargs)
        outputs = call(module, *args, **kwargs)
        # A graph may return the same tensor each time, on which only the first hook would ever run.
        if (output := first_tensor(outputs)) is not None and output.grad_fn:
            number = output.output_nr
            output.grad_fn.register_prehook(lambda gradients: before_backward(gradients[number]))
        return outputs

    kind.__call__ = watched
    try:
        yield
    finally:
        if is_inherited:
            del kind.__call__
        else:
            kind.__call__ = call

"""Two helpers for checks that watch the real pass through hooks on torch modules."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn


def first_tensor(value: object) -> Tensor | None:
    """Returns the main tensor of a module's arguments or result, which comes first, or else None."""
    items = value if isinstance(value, tuple | list) else (value,)
    return next((item for item in items if isinstance(item, Tensor)), None)


@contextlib.contextmanager
def before_each_backward(
    modules: Mapping[str, nn.Module],
    action: Callable[[str, Sequence[object], Tensor], None],
    *,
    with_arguments: bool = False,
) -> Iterator[None]:
    """Has `action` called before the backward of each forward of these modules that runs inside the context.

    It gets the module's name, the forward's positional arguments, and the gradient of its output. The
    arguments are empty unless `with_arguments` is true. The backward may come after the context has ended.
    """

    def after_forward(name: str, _: nn.Module, args: Sequence[object], outputs: object) -> None:
        output = first_tensor(outputs)
        # A hook from a checkpoint's first pass would never run, and would keep later ones from running.
        if output is None or not (output.requires_grad and torch.is_grad_enabled()):
            return
        kept = []
        if with_arguments:
            # They are copied, since selective recomputation frees an input's storage until after the hook.
            kept = [arg.detach().clone() if isinstance(arg, Tensor) else arg for arg in args]
        output.register_hook(functools.partial(action, name, kept))

    with contextlib.ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(functools.partial(after_forward, name)))
        yield


@functools.cache
def is_bias(parameter_name: str) -> bool:
    """Returns whether it is a bias, whose gradient a compiler sums in an order that it picks by timing."""
    return bool(re.search(r"\.bias\d*$", parameter_name))

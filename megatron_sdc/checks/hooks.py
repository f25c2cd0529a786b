"""Helpers for hooks on modules."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn


def first_tensor(value: Any) -> Tensor | None:
    """Modules take and return their main tensor first, alone or in a tuple."""
    items = value if isinstance(value, tuple | list) else (value,)
    return next((item for item in items if isinstance(item, Tensor)), None)


@contextlib.contextmanager
def before_each_backward(
    modules: Mapping[str, nn.Module],
    action: Callable[[str, Sequence[Any], Tensor], None],
    *,
    with_arguments: bool = False,
) -> Iterator[None]:
    """For forwards that run inside: `action` gets the module's name, arguments and output gradient."""

    def after_forward(name: str, _: nn.Module, args: Sequence[Any], outputs: Any) -> None:
        output = first_tensor(outputs)
        if output is not None and output.requires_grad:
            # Copies: selective recomputation frees an input's storage until after this hook has run.
            kept = [v.detach().clone() if isinstance(v, Tensor) else v for v in args if with_arguments]
            output.register_hook(functools.partial(action, name, kept))

    with contextlib.ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(functools.partial(after_forward, name)))
        yield

"""Connects the injector to torch's operators, wherever Megatron, the engine or an optimizer calls one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from megatron_sdc.checks.replay.operators import call_site, does_no_arithmetic, written_by
from megatron_sdc.lab.faults.injector import Site, announce
from megatron_sdc.lab.faults.patterns import format_of

_TRAINING = (
    "megatron.core.",
    "megatron.training.losses",
    "transformer_engine.",
    "torch.optim.",
    "torch.autograd",
)
_NOT_TRAINING = (
    "megatron.core.datasets.",
    "megatron.core.rerun_state_machine",
    "megatron.core.dist_checkpointing.",
)
# These only pass on what their caller has asked for.
_WRAPPERS = ("megatron_sdc.lab.cpu.", "megatron_sdc.lab.faults.", "megatron_sdc.checks.recompute_audit")


class _FaultyOperators(TorchDispatchMode):
    def __init__(self, sites: Sequence[Site]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sites = sites
        self.seen: dict[str, None] = {}
        """Each operator and place that has run since the first fault was due, in order."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        sites = [site for site in self._sites if site.has_begun]
        if not sites or func.namespace != "aten" or does_no_arithmetic(func):
            return result
        written = [tensor for tensor in written_by(args, result) if tensor.element_size() <= 4]
        module, place = call_site(_WRAPPERS) if written else ("", "")
        if module.startswith(_TRAINING) and not module.startswith(_NOT_TRAINING):
            name = func.overloadpacket.__name__
            self.seen[f"{name}@{place}"] = None
            for site in sites:
                is_here = site.fault.operator in (name, f"{name}@{place}")
                if is_here and not site.fault.pattern.unsupported_reason(format_of(written[0].dtype)):
                    # A fault is part of the operator, and runs none of its own.
                    with _disable_current_modes():
                        site.visit(written[0])
        return result


@contextlib.contextmanager
def armed(sites: Sequence[Site]) -> Iterator[None]:
    """Has each operator visit its sites while inside. If one never strikes, it lists those that have run."""
    with _FaultyOperators(sites) as mode:
        yield
    if not all(site.strikes for site in sites):
        announce(*(f"this has run: operator={operator}" for operator in mode.seen))

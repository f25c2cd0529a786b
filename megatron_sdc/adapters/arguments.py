"""A layer's arguments, in a form that lasts until the end of the step and can travel to a peer."""

from typing import Any

from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_sdc.job import Tree

_PACKED = "packed sequences"
# The peer has groups of its own in these roles.
_GROUPS = {"cp_group": "cp", "tp_cp_group": "tp_cp"}


def portable(argument: Any) -> Tree:
    if isinstance(argument, PackedSeqParams):
        fields = vars(argument) | {"cp_scatter_cache": None}
        return {_PACKED: {name: isinstance(v, ProcessGroup) or v for name, v in fields.items()}}
    # Activations may be overwritten or freed before the step ends. Masks and rotary tables are not.
    if isinstance(argument, Tensor) and argument.requires_grad:
        return argument.detach().clone().requires_grad_()
    return argument


def rebuilt(argument: Tree, groups: Any) -> Any:
    if not (isinstance(argument, dict) and _PACKED in argument):
        return argument
    packed = PackedSeqParams()
    vars(packed).update(argument[_PACKED])
    for name, role in _GROUPS.items():
        setattr(packed, name, getattr(groups, role) if getattr(packed, name) else None)
    return packed

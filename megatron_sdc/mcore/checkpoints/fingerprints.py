"""Fingerprints of what a checkpoint stores of this rank, the same before a save and after a load."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from megatron_sdc.kernels.fingerprint import derive_key, fingerprint, fingerprints
from megatron_sdc.mcore import te
from megatron_sdc.mcore.data_parallel.base import local, unwrapped
from megatron_sdc.mcore.data_parallel.fsdp import FSDP, AnyFSDP
from megatron_sdc.mcore.models import names
from megatron_sdc.mcore.models.stage import groups_of
from megatron_sdc.mcore.optimizers.base import MegatronOptimizer

# It says which part of a parameter FSDP gives this rank.
_SLICE = "megatron_fsdp_slice"
# These change the order of a weight's rows in memory.
_SETTINGS = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
_LEFT_OUT = "sdc_is_left_out_of_checkpoints"


def leave_out(parameters: Iterable[Tensor]) -> None:
    """Notes that the trainer's checkpoints do not store these parameters, so that no record covers them."""
    for parameter in parameters:
        setattr(parameter, _LEFT_OUT, True)


def stored_tensors(chunks: Sequence[Any], optimizer: MegatronOptimizer | None) -> dict[str, list[Tensor]]:
    """Returns the weights and the optimizer state that a checkpoint stores of this rank, as a list each.

    A list is named by its kind, and by a digest of all that decides which values this rank gets. Records hold
    these names, so a change to the digest would leave existing checkpoints without a fingerprint to compare.
    """
    models = [*map(unwrapped, chunks)]
    groups = groups_of(models[0])
    fsdp = FSDP(chunks) if isinstance(chunks[0], FSDP.wrapper_class) else None

    def is_saved_from_here(parameter: Any) -> bool:
        # Of the copies inside a replica, only the first is saved. Quantized weights change type in a save.
        group = groups.expt_tp if names.is_expert(parameter) else groups.tp
        is_copy = getattr(parameter, "shared", False) or (group.rank() and not names.is_split(parameter))
        return not (is_copy or hasattr(parameter, _LEFT_OUT)) and (
            bool(fsdp) or type(parameter.data) is Tensor
        )

    def described(kind: str, tensors: Mapping[str, Tensor], *more: object) -> dict[str, list[Tensor]]:
        places = [(group.rank(), group.size()) for group in (groups.tp, groups.pp, groups.ep, groups.expt_tp)]
        shapes = [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()]
        settings = [getattr(models[0].config, name, None) for name in _SETTINGS]
        name = f"{kind} {derive_key(repr((places, shapes, settings, more))):016x}"
        return {name: list(tensors.values())} if tensors else {}

    parameters = {name: p for name, p in names.parameters_of(models).items() if is_saved_from_here(p)}
    parts = [[vars(fsdp.master_of(p)).get(_SLICE) for p in parameters.values()]] if fsdp else []
    found = described("weights", own_values(chunks, parameters), *parts)
    if optimizer is not None:
        state = {name: t for name, t in optimizer.tensors().items() if name.rpartition(".")[0] in parameters}
        if fsdp:
            # A load casts FP8 weights anew.
            state = {name: tensor for name, tensor in state.items() if tensor.itemsize > 1}
        cuts = [(w.group.rank(), [tuple(b.shape) for b in w.buckets]) for w in optimizer.gathered_weights()]
        found |= described("optimizer state", state, cuts, *parts)
    return found


def own_values(chunks: Sequence[Any], parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
    """Returns this rank's values of each parameter. FSDP's checkpoints hold the masters in their place."""
    if isinstance(chunks[0], FSDP.wrapper_class):
        fsdp = FSDP(chunks)
        return {name: local(fsdp.master_of(p)).detach() for name, p in parameters.items()}
    if isinstance(chunks[0], AnyFSDP.wrapper_class):
        return {name: local(p).detach() for name, p in parameters.items()}
    return {name: te.stored_values(p) for name, p in parameters.items()}


def stored_fingerprint(tensors: Sequence[Tensor], key: int) -> int:
    return int(fingerprint(fingerprints(tensors, key), key))

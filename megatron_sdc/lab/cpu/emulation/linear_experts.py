"""Megatron's grouped experts, on the emulated grouped linear."""

import functools
from typing import Any

import torch
from megatron.core.fp8_utils import get_fp8_align_size
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.moe import experts
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn import functional

from megatron_sdc.lab.cpu.emulation.linear_grouped import EmulatedGroupedLinear
from megatron_sdc.lab.cpu.emulation.linear_wrappers import SHARDED_AXES, InMegatron
from megatron_sdc.mcore.patch import patched


class EmulatedExpertsLinear(InMegatron, EmulatedGroupedLinear):
    def __init__(
        self, mode: str, count: int, *sizes: int, config: Any, pg_collection: Any, **options: Any
    ) -> None:
        kind = (
            functools.partial(RowParallelLinear, input_is_parallel=True)
            if mode == "row"
            else ColumnParallelLinear
        )
        shared = {name: options[name] for name in ("init_method", "bias", "skip_bias_add", "is_expert")}
        each = [kind(*sizes, config=config, tp_group=pg_collection.expt_tp, **shared) for _ in range(count)]
        super().__init__(
            [linear.weight for linear in each],
            [linear.bias for linear in each if options["bias"]],
            return_bias=options["skip_bias_add"],
            fuse_wgrad_accumulation=config.gradient_accumulation_fusion,
        )
        self.config, self.is_first_microbatch = config, True
        self._sharded_axes, self._groups = SHARDED_AXES[mode], pg_collection

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        """Returns the experts as slices of one tensor, and the scales of all on this rank as one object."""
        groups, axis, sharded = self._groups, len(sharded_offsets), {}
        for name, value in self.state_dict(keep_vars=True).items():
            stem = name.rstrip("0123456789")
            count, index = (1, 0) if stem == name else (self.num_gemms, int(name.removeprefix(stem)))
            offsets = (*sharded_offsets, (axis, groups.ep.rank() * count + index, groups.ep.size() * count))
            (piece,) = make_sharded_tensors_for_checkpoint(
                {stem: value},
                prefix,
                self._sharded_axes,
                offsets,
                tp_group=groups.expt_tp,
                dp_cp_group=groups.expt_dp,
            ).values()
            sharded[prefix + name] = piece
        return sharded


def _pad(multiple: int, rows: Tensor, counts: list[int]) -> tuple[Tensor, list[int]]:
    parts = [functional.pad(part, (0, 0, 0, -len(part) % multiple)) for part in rows.split(counts)]
    return torch.cat(parts), [len(part) for part in parts]


def _unpad(multiple: int, rows: Tensor, counts: list[int]) -> Tensor:
    parts = rows.split([count + -count % multiple for count in counts])
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def grouped_experts(num_local_experts: int, config: Any, **options: Any) -> Any:
    multiple = get_fp8_align_size(config.fp8_recipe)
    submodules = experts.GroupedMLPSubmodules(
        linear_fc1=functools.partial(EmulatedExpertsLinear, "column"),
        linear_fc2=functools.partial(EmulatedExpertsLinear, "row"),
    )
    # Its constructor needs nothing of Transformer Engine but the padding.
    with patched(
        experts,
        HAVE_TE=True,
        Fp8Padding=lambda *args, **kwargs: functools.partial(_pad, multiple),
        Fp8Unpadding=lambda *args, **kwargs: functools.partial(_unpad, multiple),
    ):
        return experts.TEGroupedMLP(num_local_experts, config, submodules, **options)

"""The emulated linears, with the constructors and results that Megatron's layer specs expect.

Megatron's own linears make the parameters, so that they get the same initial values and sharding marks.
"""

from typing import Any

from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from megatron_sdc.lab.cpu.emulation.linear import EmulatedLayerNormLinear, EmulatedLinear

SHARDED_AXES = {"column": {"weight": 0, "bias": 0}, "row": {"weight": 1}}


class InMegatron:
    """Passes the first-microbatch flag, which Megatron raises in every step, on to the linear."""

    config: Any
    is_first_microbatch: bool
    return_bias: bool

    def forward(self, *inputs: Any) -> tuple[Tensor, Any]:
        is_cached = self.config.fp8 and not self.config.disable_parameter_transpose_cache
        flag = self.is_first_microbatch if is_cached else None
        output = super().forward(*inputs, is_first_microbatch=flag)  # type: ignore[misc]
        self.is_first_microbatch = False
        return output if self.return_bias else (output, None)


class _Shard(InMegatron):
    def __init__(self, local: Any, mode: str, **options: Any) -> None:
        super().__init__(  # type: ignore[call-arg]
            local.weight,
            local.bias,
            return_bias=local.skip_bias_add,
            fuse_wgrad_accumulation=local.config.gradient_accumulation_fusion,
            # For experts, the token dispatcher does the communicating.
            parallel_mode=None if local.explicit_expert_comm else mode,
            tp_group=local.tp_group,
            sequence_parallel=local.config.sequence_parallel,
            **options,
        )
        self.config, self.is_first_microbatch = local.config, True
        self._sharded_axes = SHARDED_AXES[mode]

    def sharded_state_dict(
        self: Any, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> Any:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(
            state, prefix, self._sharded_axes, sharded_offsets, **groups
        )


class EmulatedColumnParallelLinear(_Shard, EmulatedLinear):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(ColumnParallelLinear(*args, **kwargs), "column")


class EmulatedRowParallelLinear(_Shard, EmulatedLinear):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(RowParallelLinear(*args, **kwargs), "row")


class EmulatedLayerNormColumnParallelLinear(_Shard, EmulatedLayerNormLinear):
    def __init__(self, *args: Any, config: Any, **kwargs: Any) -> None:
        super().__init__(
            ColumnParallelLinear(*args, config=config, **kwargs),
            "column",
            normalization=config.normalization,
            eps=config.layernorm_epsilon,
            zero_centered_gamma=config.layernorm_zero_centered_gamma,
        )

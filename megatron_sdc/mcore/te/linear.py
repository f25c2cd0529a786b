"""Transformer Engine's linears as a `Linear`: their own kernels, run on a scratch copy of the module."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from megatron.core.fp8_utils import is_first_last_bf16_layer, is_float8tensor
from torch import Tensor, nn

from megatron_sdc.interfaces import Linear, Tree
from megatron_sdc.mcore.te.api import TransformerEngine, installed, linear_class, weight_names
from megatron_sdc.mcore.te.replay import autocast, replaying, scales, set_scales

_NO_COLLECTIVES = {
    "parallel_mode": None,
    "sequence_parallel": False,
    "tp_size": 1,
    "tp_group": None,
    "symmetric_ar_type": None,
    "ub_overlap_ag_fprop": False,
    "ub_overlap_rs_fprop": False,
    "ub_overlap_ag_dgrad": False,
    "ub_overlap_rs_dgrad": False,
    "ub_bulk_dgrad": False,
    "ub_bulk_wgrad": False,
}
_NO_BIAS = {"use_bias": False, "apply_bias": False, "return_bias": False, "gemm_bias_unfused_add": False}


def _unused_fp8_state() -> dict[str, Any]:
    """Returns a new module's FP8 attributes, so that a copy builds quantizers and scales of its own."""
    return {
        "fp8": False,
        "fp8_initialized": False,
        "fp8_meta_tensors_initialized": False,
        "fp8_meta": {"fp8_checkpoint": False, "fp8_group": None},
        "quantizers": {"scaling_fwd": [], "scaling_bwd": []},
        "_fp8_workspaces": {},
        "primary_weights_in_fp8": False,
    }


def plain_copy(parameter: Tensor) -> Tensor:
    """Returns a detached copy of the parameter, dequantized if it is in FP8."""
    with torch.no_grad():
        return parameter.dequantize() if is_float8tensor(parameter) else parameter.detach().clone()


class _TELinear:
    """Implements `Linear`."""

    def __init__(self, te: TransformerEngine, module: nn.Module, config: Any, layer_number: int) -> None:
        self.module = module
        self.weight: Tensor = getattr(module, weight_names(module)[0])
        self.is_fp8 = bool(config.fp8) and not is_first_last_bf16_layer(config, layer_number - 1)
        self._te = te
        self._class = linear_class(module)
        self._is_grouped = self._class is te.GroupedLinear
        self._config = config
        self._layer_number = layer_number

    def operands(self, args: Sequence[Any], output_gradient: Tensor) -> Tree:
        module: Any = self.module
        # Made-up operands have the whole sequence on both sides.
        is_sharded = module.sequence_parallel and len(args[0]) != len(output_gradient)
        sharded_side = module.parallel_mode if is_sharded else None

        def gathered(tensor: Tensor, side: str) -> Tensor:
            return torch.cat([tensor.detach()] * (module.tp_size if side == sharded_side else 1))

        if self._is_grouped and len(args) == 1:
            # Without a router, the first expert gets all tokens.
            rows, output_gradient = args[0].flatten(0, -2), output_gradient.flatten(0, -2)
            args = rows, [len(rows)] + [0] * (module.num_gemms - 1)
        return {
            # The residual stream may be in FP32. Megatron's wrapper casts it likewise.
            "inputs": gathered(args[0], "column").to(self.weight.dtype),
            "output_gradient": gathered(output_gradient, "row"),
            "tokens_per_expert": torch.as_tensor(args[1]).tolist() if self._is_grouped else None,
            "parameters": {name: plain_copy(p) for name, p in module.named_parameters(recurse=False)},
            "scales": scales(module),
        }

    def run(self, operands: Tree) -> Mapping[str, Tensor]:
        scratch = self._scratch(self._class, operands["parameters"])
        return self._both_passes(
            scratch,
            operands["inputs"],
            operands["output_gradient"],
            operands["tokens_per_expert"],
            operands["scales"],
        )

    def multiply(
        self, inputs: Tensor, weight: Tensor, output_gradient: Tensor, accumulated: float = 0.0
    ) -> Sequence[Tensor]:
        name = weight_names(self.module)[0]
        inputs, weight, output_gradient = (t.to(self.weight.dtype) for t in (inputs, weight, output_gradient))
        # A plain linear calls the same GEMM as one with a norm, and has nearly the same attributes.
        scratch = self._scratch(
            self._class if self._is_grouped else self._te.Linear, {name: weight}, accumulated
        )
        vars(scratch).update(_NO_BIAS)
        vars(scratch).setdefault("save_original_input", False)
        if self._is_grouped:
            vars(scratch).update(num_gemms=1, bias0=weight.new_empty(0))
            rows = inputs.flatten(0, -2)
            results = self._both_passes(scratch, rows, output_gradient.flatten(0, -2), [len(rows)], None)
        else:
            results = self._both_passes(scratch, inputs, output_gradient, None, None)
        output = results["output"].view(output_gradient.shape)
        return output, results["input_grad"].view(inputs.shape), results[f"{name}.grad"]

    def _scratch(self, kind: Any, values: Mapping[str, Tensor], accumulated: float = 0.0) -> Any:
        """Returns a shallow copy of the module that shares nothing that a pass writes to."""
        scratch = object.__new__(kind)
        vars(scratch).update(vars(self.module), **_NO_COLLECTIVES, **_unused_fp8_state())
        parameters = {name: nn.Parameter(value.detach()) for name, value in values.items()}
        vars(scratch)["_parameters"] = parameters
        main_grad = getattr(self.weight, "main_grad", None)
        if scratch.fuse_wgrad_accumulation and main_grad is not None:
            for name in parameters.keys() & weight_names(self.module):
                vars(parameters[name])["main_grad"] = main_grad.new_full(parameters[name].shape, accumulated)
        else:
            scratch.fuse_wgrad_accumulation = False
        return scratch

    def _both_passes(
        self,
        scratch: Any,
        inputs: Tensor,
        output_gradient: Tensor,
        tokens_per_expert: list[int] | None,
        saved_scales: Tree,
    ) -> dict[str, Tensor]:
        """Runs the copy forward and backward, and returns the results under the names of `Linear.run`."""
        inputs = inputs.detach().requires_grad_()
        splits = [] if tokens_per_expert is None else [tokens_per_expert]
        parameters = dict(scratch.named_parameters(recurse=False))
        with replaying(scratch), torch.enable_grad():
            with autocast(self._config, self._layer_number):
                scratch.init_fp8_metadata(num_gemms=len(weight_names(scratch)))
                set_scales(scratch, saved_scales)
                # Through the class: no hook fires, and nothing that was bound to the live module is called.
                output = type(scratch).forward(scratch, inputs, *splits, is_first_microbatch=None)
            output = output[0] if isinstance(output, tuple) else output
            leaves = [inputs, *parameters.values()]
            input_grad, *gradients = torch.autograd.grad(output, leaves, output_gradient, allow_unused=True)
        results = {"output": output.detach(), "input_grad": input_grad}
        for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
            # A bias that the caller adds has no gradient here.
            if (produced := getattr(parameter, "main_grad", gradient)) is not None:
                results[f"{name}.grad"] = produced
        return results


def linear_of(module: nn.Module, config: Any, layer_number: int) -> Linear | None:
    """Returns the adapter for one of Transformer Engine's linears that has its own weights, or else None."""
    te = installed()
    if not te or not linear_class(module) or getattr(module, weight_names(module)[0], None) is None:
        return None
    return _TELinear(te, module, config, layer_number)

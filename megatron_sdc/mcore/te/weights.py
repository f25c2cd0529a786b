"""All that an FP8 matmul reads of a weight, as plain tensors that replicas must hold alike."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from megatron_sdc.interfaces import ReplicatedWeights, Tree
from megatron_sdc.mcore.te.replay import delayed_states

_BLOCK = 128
_MX_BLOCK = 32

type _Part = tuple[ProcessGroup, str, Tensor]


def stored_values(parameter: Tensor) -> Tensor:
    """Returns the plain tensor that holds the parameter's bytes: for a quantized one, its row-wise data."""
    for name in ("_rowwise_data", "_data"):
        if isinstance(values := getattr(parameter, name, None), Tensor):
            return values
    return parameter.data


def scales_reader(parameters: Iterable[Tensor]) -> Callable[[], list[Tensor]]:
    """Returns a function that gives the inverse scales of `stored_values`, for the quantized parameters."""
    holders = [vars(parameter) for parameter in parameters if quantized_parts(parameter)]
    names = ["_scale_inv" if "_scale_inv" in held else "_rowwise_scale_inv" for held in holders]
    return lambda: [*map(operator.getitem, holders, names)]


def quantized_parts(tensor: Any) -> dict[str, Tensor]:
    """Returns views of the data and scales that a matmul may read of a tensor, or none if it is plain."""
    held = vars(tensor)
    if "_scale_inv" in held:
        transpose = None if tensor._transpose_invalid else tensor._transpose
        parts = {"data": tensor._data, "scale_inv": tensor._scale_inv, "transpose": transpose}
        return {name: part for name, part in parts.items() if part is not None}
    found = {}
    for side in ("rowwise", "columnwise"):
        if (data := held.get(f"_{side}_data")) is not None:
            found[f"{side}_data"] = data
            if (scales := _block_scales(tensor, side)) is not None:
                found[f"{side}_scale_inv"] = scales
    return found


def _block_scales(tensor: Any, side: str) -> Tensor | None:
    """Returns the inverse scales of one side without their padding, which is uninitialized."""
    scales: Tensor = getattr(tensor, f"_{side}_scale_inv")
    # A weight is a matrix. Block scaling stores its columnwise copy transposed, and MXFP8 does not.
    rows, columns = getattr(tensor, f"_{side}_data").shape
    if hasattr(tensor, "_is_2D_scaled"):
        blocks = math.ceil(columns / _BLOCK)
        return scales[:, : blocks if tensor._is_2D_scaled else rows]
    used = (
        scales[:rows, : columns // _MX_BLOCK] if side == "rowwise" else scales[: rows // _MX_BLOCK, :columns]
    )
    # Swizzling scatters the padding. There is none if both sizes of the weight are multiples of 128.
    return None if tensor._with_gemm_swizzled_scales and used.shape != scales.shape else used


class FP8Weights:
    """Finds what the FP8 matmuls of a model read besides `stored_values` of its parameters.

    Dense weights and experts' are in separate sets. A tensor is named by its weight or module, a colon, and
    the part. The engine replaces tensors at any time, so none is kept here.
    """

    def __init__(
        self,
        root: nn.Module,
        names: Mapping[nn.Module, str],
        parameters: Mapping[str, nn.Parameter],
        config: Any,
        group_of: Callable[[nn.Parameter | None], ProcessGroup],
    ) -> None:
        """`group_of` returns the ranks that share a parameter, and for None those of a dense one."""
        self._root = root
        self._parameters = {name: (p, group_of(p)) for name, p in parameters.items() if quantized_parts(p)}
        self._modules: dict[str, tuple[nn.Module, str, ProcessGroup]] = {}
        # With this option, each replica has delayed scales of its own.
        if config.fp8 and not (config.fp8_recipe == "delayed" and config.tp_only_amax_red):
            self._modules = {
                path: (module, names[module], group_of(next(module.parameters(), None)))
                for path, module in root.named_modules()
                if "fp8_meta" in vars(module)
            }

    def between_steps(self) -> list[ReplicatedWeights]:
        return [*self._of_parameters(), *self._scales(is_recomputed=False)]

    def after_backward(self, initial_scales: Tree) -> list[ReplicatedWeights]:
        """Takes what `te.scales` has returned for the whole model before the pass, and may repair that.

        Those are the scales that the first microbatch has read, and a recompute begins with them.
        """
        made_by_pass = [*self._scales(is_recomputed=True), *self._casts()]
        return [*self._of_parameters(), *self._saved_scales(initial_scales), *made_by_pass]

    def _of_parameters(self) -> list[ReplicatedWeights]:
        """Returns the scales and columnwise copies of the parameters that are stored in FP8."""
        frozen = {name for name, (parameter, _) in self._parameters.items() if not parameter.requires_grad}
        parts = (
            (group, f"{name}:{part}", values)
            for name, (parameter, group) in self._parameters.items()
            for part, values in quantized_parts(parameter).items()
            if values is not stored_values(parameter)
        )
        return _sets(parts, outlives_update=lambda name: name.partition(":")[0] in frozen)

    def _casts(self) -> list[ReplicatedWeights]:
        """Returns the FP8 copies of other parameters, which a step's first microbatch makes for all."""
        parts = (
            (group, f"{name}.{weight}:{part}", values)
            for module, name, group in self._modules.values()
            for weight, cast in sorted(vars(module)["_fp8_workspaces"].items())
            for part, values in quantized_parts(cast).items()
        )
        return _sets(parts, outlives_update=lambda _: False, is_recomputed=True)

    def _scales(self, *, is_recomputed: bool) -> list[ReplicatedWeights]:
        """Returns the scales and amax histories of delayed scaling."""
        states = delayed_states(self._root) if self._modules else {}
        parts = self._settled((key, state.scale, state.amax_history) for key, state in states.items())
        return _sets(parts, outlives_update=lambda _: True, is_recomputed=is_recomputed)

    def _saved_scales(self, saved: Tree) -> list[ReplicatedWeights]:
        if saved is None or not (self._modules and (live := delayed_states(self._root))):
            return []
        keys, values = saved
        shapes = [tensor.shape for key in keys for tensor in (live[key].scale, live[key].amax_history)]
        parts = values.split([shape.numel() for shape in shapes])
        views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        states = zip(keys, views[::2], views[1::2], strict=True)
        return _sets(self._settled(states), outlives_update=lambda _: True)

    def _settled(self, states: Iterable[tuple[str, Tensor, Tensor]]) -> Iterator[_Part]:
        """Yields each scale and history, but for the first row, whose amaxes are not yet reduced."""
        for key, scale, history in states:
            path, _, direction = key.rpartition(":")
            _, name, group = self._modules[path]
            yield group, f"{name}:{direction}.scale", scale
            yield group, f"{name}:{direction}.amax_history", history[1:]


def _sets(
    parts: Iterable[_Part],
    *,
    outlives_update: Callable[[str], bool],
    is_recomputed: bool = False,
) -> list[ReplicatedWeights]:
    """Returns a set for each group. All ranks of a stage hold the same modules, in the same order."""
    by_group: dict[ProcessGroup, dict[str, Tensor]] = {}
    for group, name, values in parts:
        by_group.setdefault(group, {})[name] = values
    return [
        ReplicatedWeights(
            group=group,
            tensors=tensors,
            outlives_update=outlives_update,
            optimizer_state=list,
            is_recomputed=is_recomputed,
        )
        for group, tensors in by_group.items()
    ]

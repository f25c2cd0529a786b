"""Any model of no known family: BERT, T5, a multimodal model, or a script's own class."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from megatron_sdc.interfaces import Linear
from megatron_sdc.mcore.models.family import ModelFamily
from megatron_sdc.mcore.models.linears import TorchLinear, is_linear


class Other(ModelFamily):
    """Finds layers and linears wherever they are. Nothing is replayed but linears, on scratch copies."""

    model_class = nn.Module
    layers_path = ""
    traced = ()
    can_replay = False

    def is_built_from(self, args: Any) -> bool:
        return False

    def stacks(self, chunk: nn.Module) -> Sequence[str]:
        return list(_lists_with_linears(chunk, ""))

    def layers(self, chunk: Any) -> dict[str, nn.Module]:
        """Returns the members of the lists that hold linears. Without a list, each linear is a layer."""
        stacked = {module for path in self.stacks(chunk) for module in chunk.get_submodule(path)}
        return {
            name: module
            for name, module in self.renumbered(chunk, chunk.named_modules()).items()
            if (module in stacked and _has_linear(module) if stacked else is_linear(module))
        }

    def renumbered[T](self, chunk: nn.Module, members: Iterable[tuple[str, T]]) -> dict[str, T]:
        # Each of a rank's chunks may have a member of the same name.
        prefix = f"chunk{stage}." if (stage := getattr(chunk, "vp_stage", None)) else ""
        return {prefix + name: member for name, member in super().renumbered(chunk, members).items()}

    def linear_of(self, module: nn.Module, owner: Any, layer_number: int) -> Linear | None:
        if type(module) is nn.Linear:
            return TorchLinear(module)
        return super().linear_of(module, owner, layer_number)


def _has_linear(root: nn.Module) -> bool:
    return any(map(is_linear, root.modules()))


def _lists_with_linears(root: nn.Module, prefix: str) -> Iterator[str]:
    """Yields the paths of the outermost ones, so a list of experts is part of its layer."""
    for name, child in root.named_children():
        if not isinstance(child, nn.ModuleList):
            yield from _lists_with_linears(child, f"{prefix}{name}.")
        elif _has_linear(child):
            yield prefix + name

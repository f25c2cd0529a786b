"""The interface of a model family: all that depends on how one of Megatron's model classes is built."""

import abc
import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import nn

from megatron_sdc.interfaces import Linear, ModelAdapter
from megatron_sdc.mcore.data_parallel.base import working
from megatron_sdc.mcore.models.linears import linear_of

MTP = "mtp."
"""The beginning of the names of all that multi-token prediction adds to a model."""


class TokenWork(NamedTuple):
    """The arithmetic that one token causes on one rank."""

    parameters: float
    """The number of parameters that the token meets."""
    head_in_layers: float
    """The arithmetic of the output layer and of multi-token prediction, as a multiple of one layer's."""


class SizeEstimate(NamedTuple):
    """The size of the stage with the most layers on one rank, as worked out from Megatron's arguments."""

    layers: int
    dense_parameters: float
    expert_parameters: float
    work: TokenWork
    assumptions: Sequence[str] = ()
    """What the arguments left open, each as a phrase that follows "assumed:"."""
    stages: Sequence[tuple[float, float]] = ()
    """The dense and the experts' parameters on one rank of each stage."""


class ModelFamily(abc.ABC):
    """Tells the model adapter where a model's layers are, and which of its modules matter.

    A chunk is one pipeline stage's part of the model, without Megatron's wrappers. The names that a family
    gives to parameters go into the keys of checkpoints' fingerprints, so they must never change.
    """

    model_class: ClassVar[type[nn.Module]]
    layers_path: ClassVar[str]
    """The path from a chunk to the list of its layers. Each layer has a `layer_number`, counted from 1."""
    traced: ClassVar[tuple[str, ...]]
    """Audits fingerprint the output of each module whose own name begins with one of these."""
    output_layer: ClassVar[str] = "output_layer"
    """The name of the linear that computes the logits."""
    tied_weight: ClassVar[str] = "embedding.word_embeddings.weight"
    """The name of the weight that the first and the last pipeline stage may share."""
    can_replay: ClassVar[bool] = True
    """Whether a pass through the model, or through one of its layers, can be run again."""

    @abc.abstractmethod
    def is_built_from(self, args: Any) -> bool:
        """Returns whether Megatron's arguments describe a model of this family. `doctor` calls it."""

    def estimate(self, args: Any) -> SizeEstimate | None:
        """Returns the model's size for `doctor`, which builds no model, or None if there is no formula."""
        return None

    def attention_work(self, config: Any, sequence_length: int) -> float:
        """Returns an attention's multiplications for each token that involve no parameter."""
        return 0.0

    def stacks(self, chunk: nn.Module) -> Sequence[str]:
        """Returns the paths of the chunk's lists of layers, which need not all be among `layers`."""
        return [self.layers_path]

    def layers(self, chunk: Any) -> dict[str, nn.Module]:
        """Returns the layers that audits take in turn, under names that count them over all stages."""
        stack = chunk.get_submodule(self.layers_path)
        return {f"{self.layers_path}.{n}": layer for n, layer in zip(_numbers(stack), stack, strict=True)}

    def renumbered[T](self, chunk: nn.Module, members: Iterable[tuple[str, T]]) -> dict[str, T]:
        """Renames a chunk's modules or parameters as `layers` does. The chunk itself counts from 0."""
        numbers = {path: _numbers(chunk.get_submodule(path)) for path in self.stacks(chunk)}
        if not numbers:
            return dict(members)
        own_layer = re.compile(rf"^({'|'.join(map(re.escape, numbers))})\.(\d+)")
        return {
            own_layer.sub(lambda match: f"{match[1]}.{numbers[match[1]][int(match[2])]}", name): member
            for name, member in members
        }

    def linear_of(self, module: nn.Module, owner: Any, layer_number: int) -> Linear | None:
        """Returns the adapter for a module of the model `owner`, or None if it is no linear to audit."""
        return linear_of(module, owner, layer_number)

    def measure(self, model: ModelAdapter, config: Any) -> TokenWork:
        """Counts a token's work in a model that has been built."""
        in_use = share_of_experts_in_use(config)
        met = {p: p.numel() * (in_use if ".experts." in name else 1) for name, p in model.parameters.items()}
        layers = model.layers.values()
        attentions = sum(hasattr(getattr(layer, "self_attention", None), "linear_proj") for layer in layers)
        work = sum(met.get(working(p), 0) for layer in layers for p in layer.parameters())
        work += attentions * self.attention_work(config, model.token_shape[0] * config.context_parallel_size)
        head = sum(met[p] for name, p in model.parameters.items() if name.startswith(f"{MTP}layers."))
        if output_layer := model.linears.get(self.output_layer):
            head += output_layer.weight.numel() * (1 + (config.mtp_num_layers or 0))
        return TokenWork(sum(met.values()), head / (work / len(layers)) if work else 0)


def _numbers(stack: Any) -> Sequence[int]:
    """Returns each layer's place among those of all stages, or in its list if the layers do not tell."""
    numbers = [(getattr(layer, "layer_number", None) or 0) - 1 for layer in stack]
    return numbers if len(set(numbers) - {-1}) == len(numbers) else range(len(numbers))


def share_of_experts_in_use(config: Any) -> float:
    """Returns how much of a rank's experts a token meets on average. It meets only those it is routed to."""
    return float(config.moe_router_topk * config.expert_model_parallel_size / (config.num_moe_experts or 1))

"""The interface of a model family: all that depends on how one of Megatron's model classes is built."""

import abc
import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import nn

from megatron_sdc.interfaces import ModelAdapter


class TokenWork(NamedTuple):
    """The arithmetic that one token causes on one rank."""

    parameters: float
    """The number of parameters that the token meets."""
    head_in_layers: float
    """The arithmetic of the output layer, as a multiple of one layer's."""


class SizeEstimate(NamedTuple):
    """The size of the first pipeline stage on one rank, as worked out from Megatron's arguments."""

    layers: int
    dense_parameters: float
    expert_parameters: float
    work: TokenWork
    assumptions: Sequence[str] = ()
    """What the arguments left open, each as a phrase that follows "assumed:"."""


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

    @abc.abstractmethod
    def is_built_from(self, args: Any) -> bool:
        """Returns whether Megatron's arguments describe a model of this family. `doctor` calls it."""

    @abc.abstractmethod
    def selectively_recomputed(self, layer: nn.Module, choices: Sequence[str]) -> list[str]:
        """Returns the paths of the layer's modules that run twice with these `--recompute-modules`."""

    def estimate(self, args: Any) -> SizeEstimate | None:
        """Returns the model's size for `doctor`, which builds no model, or None if there is no formula."""
        return None

    def attention_work(self, config: Any, sequence_length: int) -> float:
        """Returns a layer's multiplications for each token that involve no parameter."""
        return 0.0

    def layers(self, chunk: Any) -> dict[str, nn.Module]:
        """Returns the chunk's layers, under names that count layers over all pipeline stages."""
        return {
            f"{self.layers_path}.{layer.layer_number - 1}": layer
            for layer in chunk.get_submodule(self.layers_path)
        }

    def renumbered[T](self, chunk: nn.Module, members: Iterable[tuple[str, T]]) -> dict[str, T]:
        """Renames a chunk's modules or parameters as `layers` does. The chunk itself counts from 0."""
        layer_names = list(self.layers(chunk))
        own_layer = re.compile(rf"^{re.escape(self.layers_path)}\.(\d+)")
        return {
            own_layer.sub(lambda match: layer_names[int(match[1])], name): member for name, member in members
        }

    def measure(self, model: ModelAdapter, config: Any) -> TokenWork:
        """Counts a token's work in a model that has been built, on a stage that has layers."""
        in_use = share_of_experts_in_use(config)
        met = {
            name: p.numel() * (in_use if ".experts." in name else 1) for name, p in model.parameters.items()
        }
        in_layers = sum(number for name, number in met.items() if name.startswith(f"{self.layers_path}."))
        sequence_length = model.token_shape[0] * config.context_parallel_size
        per_layer = in_layers / len(model.layers) + self.attention_work(config, sequence_length)
        head = model.linears.get(self.output_layer)
        return TokenWork(sum(met.values()), head.weight.numel() / per_layer if head else 0)


def share_of_experts_in_use(config: Any) -> float:
    """Returns how much of a rank's experts a token meets on average. It meets only those it is routed to."""
    return float(config.moe_router_topk * config.expert_model_parallel_size / (config.num_moe_experts or 1))

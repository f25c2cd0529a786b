"""The job's layout and workload, as measured on the built model. They are the same on every rank."""

from collections.abc import Container
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.msc_utils import MultiStorageClientFeature

from megatron_sdc.comm.group import Group
from megatron_sdc.comm.topology import Layout
from megatron_sdc.core.startup_block import count
from megatron_sdc.interfaces import Kernels
from megatron_sdc.mcore import features, recomputation, te
from megatron_sdc.mcore.models import FAMILIES, stage
from megatron_sdc.mcore.models.base import MegatronModel
from megatron_sdc.mcore.optimizers.base import clips_in_groups
from megatron_sdc.mcore.trainers.base import TrainerCheckpoints
from megatron_sdc.state.snapshots import free_host_bytes
from megatron_sdc.workload import Capability, Workload

_MOST_OF_FREE = 0.6


def find_layout(model: MegatronModel, world: Group) -> Layout:
    """Returns each rank's stage, replica and model-parallel group. All ranks call it at start-up."""
    partners = [min(dist.get_process_group_ranks(group)) for group in model.model_parallel_groups]
    stages, all_partners = zip(*world.gather([model.groups.pp.rank(), partners]).values(), strict=True)
    layout = Layout.of(stages, all_partners)
    if not model.config.num_moe_experts:
        return layout
    dense = [min(dist.get_process_group_ranks(group)) for group in (model.groups.tp, model.groups.cp)]
    all_dense, counts = zip(*world.gather([dense, len(model.attention_only.layers)]).values(), strict=True)
    return layout.with_attention(all_dense) if any(counts) else layout


def unsupported_in_other_model(class_name: str) -> dict[Capability, str]:
    """Returns what a model of no known family cannot do, with the reason."""
    known = " and ".join(family.model_class.__name__ for family in FAMILIES)
    why = f"only {known} can be replayed, and not {class_name}"
    return dict.fromkeys((Capability.RERUN_STEP, Capability.MODULE_HOOKS), why)


def measure_workload(model: MegatronModel, layout: Layout, world: Group, ranks_on_node: int) -> Workload:
    """Returns the workload of the pipeline stage with the most layers. All ranks call it at start-up."""
    own = _own_workload(model) if model.parameters else {"layers": 0}
    largest = max(world.gather(own).values(), key=lambda fields: (fields["layers"], len(fields)))
    unsupported = features.unsupported(model.settings, **checkpoint_options(model.trainer.storage))
    if not model.family.can_replay:
        unsupported |= unsupported_in_other_model(type(model.models[0]).__name__)
    spots = blind_spots(model.settings, model.kernels, model.data_parallel.expert_group.size(), unsupported)
    if not largest["layers"]:
        largest["layers"] = 1
        spots.append("No linear was found in the model, so none is audited.")
    free = [
        size
        for size in world.gather(spare_host_bytes(free_host_bytes(), ranks_on_node)).values()
        if size is not None
    ]
    return Workload(
        **largest,
        host_bytes=min(free, default=None),
        stages=model.groups.pp.size(),
        mp_group_size=layout.mp_group_size,
        attention_replicas=layout.of_attention.replicas if layout.of_attention else 0,
        weight_copies=model.data_parallel.dense_group.size(),
        has_sole_casts=has_sole_casts(model.settings, model.data_parallel.dense_group.size()),
        has_own_casts=has_own_casts(model.settings),
        has_tied_weights=model.groups.tp.size() > 1 or stage.shares_embedding(model.models[0]),
        snapshot_bytes=int(world.all_reduce_max(torch.tensor(model.optimizer.state_bytes))),
        unsupported=unsupported,
        blind_spots=spots,
    )


def spare_host_bytes(free: int | None, ranks_on_node: int) -> int | None:
    """Returns what a rank's snapshots may take by default. Data loaders and saves need the rest."""
    return None if free is None else int(_MOST_OF_FREE * free / ranks_on_node)


def checkpoint_options(storage: TrainerCheckpoints | None) -> dict[str, object]:
    """Returns how a trainer saves, under the names that the table of features uses."""
    if not storage:
        return {"loop_saves_checkpoints": True}
    return {
        "custom_manager_class": storage.has_own_layout(),
        "save": storage.settings.save,
        "enable_msc": MultiStorageClientFeature.is_enabled(),
        "dataloader_save": storage.saves_data_loader(),
    }


def describe(config: Any, replicas: int) -> str:
    """Returns the layout in words, such as "2 replicas of TP2 x PP4"."""
    sizes = {
        "TP": config.tensor_model_parallel_size,
        "CP": config.context_parallel_size,
        "EP": config.expert_model_parallel_size,
        "PP": config.pipeline_model_parallel_size,
    }
    parts = " x ".join(f"{name}{size}" for name, size in sizes.items() if size > 1)
    return count(replicas, "replica") + (f" of {parts}" if parts else "")


def boundary_bytes(config: Any, tokens: int) -> float:
    """Returns the bytes that a stage sends and receives in one step, in both directions."""
    if config.pipeline_model_parallel_size == 1:
        return 0
    transfers = 4 * (config.virtual_pipeline_model_parallel_size or 1)
    shards = config.tensor_model_parallel_size if config.sequence_parallel else 1
    return float(transfers * tokens * config.hidden_size * config.params_dtype.itemsize / shards)


def has_sole_casts(config: Any, dense_copies: int) -> bool:
    is_sharded = config.use_distributed_optimizer or getattr(
        config, "use_layer_wise_distributed_optimizer", False
    )
    return config.params_dtype != torch.float32 and (is_sharded or dense_copies == 1)


def has_own_casts(config: Any) -> bool:
    return bool(config.fp8 and config.fp8_recipe == "delayed" and getattr(config, "tp_only_amax_red", False))


def fp8_copy_bytes(config: Any) -> int:
    """Returns the bytes that cached FP8 casts add to each parameter, as if all belonged to linears."""
    return 2 if config.fp8 and not getattr(config, "fp8_param_gather", False) else 0


def blind_spots(
    config: Any, kernels: Kernels, expert_copies: int, unsupported: Container[Capability]
) -> list[str]:
    """Returns the sentences of the start-up block that follow from Megatron's kernels and layout."""
    spots = features.limits(config)
    if getattr(config, "reuse_grad_buf_for_mxfp8_param_ag", False):
        spots.append(
            "The cast from masters to weights is not checked, nor damage that the gather gives to all."
        )
    elif getattr(config, "fp8_param_gather", False):
        spots.append("The cast from masters to FP8 weights is not checked.")
    elif getattr(config, "use_precision_aware_optimizer", False) and not config.fp8:
        spots.append("The optimizer's kernel writes the weights itself, so `cast` does not check them.")
    if getattr(config, "calculate_per_token_loss", False):
        spots.append("The division of the gradients by the number of tokens is not checked.")
    if clips_in_groups(config):
        spots.append("Some parameters are clipped by a norm of their own, so only the norms are checked.")
    if getattr(config, "use_megatron_fsdp", False):
        spots.append("Damage to the weights that FSDP gathers for a pass is seen only as a wrong result.")
    if "muon" in getattr(config, "optimizer", ""):
        spots.append(
            "Muon's update is checked only against its largest possible size, and by comparing replicas."
        )
    if config.num_moe_experts and expert_copies == 1:
        spots.append("The experts' weights exist only once, so they are not compared.")
    if Capability.RERUN_STEP in unsupported:
        return spots
    spots += [
        f"From {kernel} on, audits use a tolerance and miss small faults. --sdc-deterministic lifts that."
        for kernel in dict.fromkeys(kernels.unrepeatable.values())
    ]
    if kernels.hidden_collectives:
        spots.append(
            "Some exchanges between ranks cannot be watched. Next to those, only a lasting fault in a linear "
            "is traced to one rank."
        )
    if getattr(config, "mtp_num_layers", None):
        spots.append("Only the microbatch audit covers the layers of multi-token prediction.")
    return spots


def _own_workload(model: MegatronModel) -> dict[str, Any]:
    """Returns the fields of `Workload` that differ between stages, in a form that can be gathered."""
    sequence, batch = model.token_shape
    microbatches = model.trainer.microbatches()
    tokens = microbatches * batch * sequence
    work = model.family.measure(model, model.config)
    weight_bytes = sum(tensor.nbytes for weights in model.weights() for tensor in weights.tensors.values())
    weight_bytes += fp8_copy_bytes(model.settings) * sum(p.numel() for p in model.parameters.values())
    # An FP8 parameter has a columnwise copy of its own size.
    weight_bytes += sum(p.numel() for p in model.parameters.values() if te.stored_values(p).itemsize == 1)
    if model.optimizer.gathered_weights():
        # They are also read as they arrive.
        weight_bytes += sum(p.nbytes for p in model.parameters.values())
    buffer_bytes = model.data_parallel.bytes_to_reduce(microbatches)
    reduced_bytes = sum(gradient.nbytes for gradient in model.reduced_gradients())
    recomputed_bytes = recomputation.output_bytes(model.config, len(model.layers), tokens)
    return {
        "microbatches": microbatches,
        "tokens": tokens,
        "parameters": work.parameters,
        "is_on_cpu": model.device.type == "cpu",
        "layers": len(model.layers),
        "head_in_layers": work.head_in_layers,
        "weight_bytes": weight_bytes / work.parameters,
        "gradient_bytes": (buffer_bytes + reduced_bytes) / work.parameters,
        "reduced_bytes": reduced_bytes / work.parameters,
        "state_bytes": model.optimizer.state_bytes / work.parameters,
        "boundary_bytes": boundary_bytes(model.config, tokens) / work.parameters,
        "recomputed_bytes": recomputed_bytes / work.parameters,
    }

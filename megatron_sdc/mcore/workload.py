"""The job's layout and workload, the same on every rank."""

from typing import Any

import torch
import torch.distributed as dist

from megatron_sdc.comm.group import Group
from megatron_sdc.comm.topology import Layout
from megatron_sdc.core.startup_block import count
from megatron_sdc.interfaces import Capability, Kernels, Workload
from megatron_sdc.mcore.features import hindrance
from megatron_sdc.mcore.models.base import MegatronModel


def find_layout(job: MegatronModel, world: Group) -> Layout:
    partners = [min(dist.get_process_group_ranks(group)) for group in job.model_parallel_groups]
    stages, all_partners = zip(*world.gather([job.groups.pp.rank(), partners]).values(), strict=True)
    return Layout.of(stages, all_partners)


def measure_workload(job: MegatronModel, layout: Layout, world: Group, rescue_hindrance: str) -> Workload:
    """Of the stage with the most layers."""
    own = _own_workload(job) if job.layers else {"layers": 0}
    largest = max(world.gather(own).values(), key=lambda fields: fields["layers"])
    return Workload(
        **largest,
        mp_group_size=layout.mp_group_size,
        weight_copies=job.chunks[0].dp_cp_group.size(),
        has_tied_weights=job.groups.tp.size() > 1
        or (job.groups.pp.size() > 1 and job.models[0].share_embeddings_and_output_weights),
        snapshot_bytes=int(world.maximum(torch.tensor(job.optimizer.state_bytes))),
        unsupported=unsupported(hindrance(job.config), job.optimizer.unsupported_reason, rescue_hindrance),
        blind_spots=blind_spots(job.config, job.kernels, job.chunks[0].expt_dp_group.size()),
    )


def unsupported(hooks: str, optimizer_state: str, rescue: str) -> dict[Capability, str]:
    reasons = {
        Capability.MODULE_HOOKS: hooks,
        Capability.OPTIMIZER_STATE: optimizer_state,
        Capability.RESCUE: rescue,
    }
    return {capability: why for capability, why in reasons.items() if why}


def describe(config: Any, replicas: int) -> str:
    sizes = {
        "TP": config.tensor_model_parallel_size,
        "CP": config.context_parallel_size,
        "EP": config.expert_model_parallel_size,
        "PP": config.pipeline_model_parallel_size,
    }
    parts = " x ".join(f"{name}{size}" for name, size in sizes.items() if size > 1)
    return count(replicas, "replica") + (f" of {parts}" if parts else "")


def _own_workload(job: MegatronModel) -> dict[str, Any]:
    config, (sequence, batch) = job.config, job.token_shape
    hidden, shards = config.hidden_size, config.tensor_model_parallel_size
    # A token meets only its own experts. Which those are does not matter here.
    in_use = config.moe_router_topk * config.expert_model_parallel_size / (config.num_moe_experts or 1)
    work = {n: p.numel() * (in_use if ".experts." in n else 1) for n, p in job.parameters.items()}
    parameters = sum(work.values())
    # Multiplications per token. Causal attention adds about one per position and channel.
    attention = sequence * config.context_parallel_size * hidden / shards
    per_layer = (
        sum(n for name, n in work.items() if name.startswith("decoder.layers.")) / len(job.layers) + attention
    )
    head = job.linears.get("output_layer")
    tokens = job.host.microbatches() * batch * sequence
    weights = [tensor for weights in job.weights() for tensor in weights.tensors.values()]
    gradients = [*job.buffers.gradients(), *job.reduced_gradients()]
    is_sharded = config.sequence_parallel or config.recompute_granularity == "selective"
    recomputed = (
        len(job.recomputed) * tokens * hidden * config.params_dtype.itemsize / (shards if is_sharded else 1)
    )
    return {
        "microbatches": job.host.microbatches(),
        "tokens": tokens,
        "parameters": parameters,
        "is_on_cpu": job.device.type == "cpu",
        "layers": len(job.layers),
        "head_in_layers": head.weight.numel() / per_layer if head else 0,
        "weight_bytes": sum(weight.nbytes for weight in weights) / parameters,
        "gradient_bytes": sum(gradient.nbytes for gradient in gradients) / parameters,
        "reduced_bytes": sum(gradient.nbytes for gradient in job.reduced_gradients()) / parameters,
        "state_bytes": job.optimizer.state_bytes / parameters,
        "recomputed_bytes": recomputed / parameters,
    }


def blind_spots(config: Any, kernels: Kernels, expert_copies: int) -> list[str]:
    if hindrance(config):
        return []
    spots = [
        f"From {kernel} on, audits use a tolerance and miss small faults. --sdc-deterministic lifts that."
        for kernel in kernels.unrepeatable.values()
    ]
    if kernels.hidden_collectives:
        spots.append(
            "Some exchanges between ranks cannot be watched. Next to those, only a lasting fault in a linear "
            "is traced to one rank."
        )
    if config.num_moe_experts and expert_copies == 1:
        spots.append("The experts' weights exist only once, so they are not compared.")
    return spots

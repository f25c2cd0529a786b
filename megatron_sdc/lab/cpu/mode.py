"""Makes real Megatron train on CPU over gloo, by answering its CUDA calls.

`run --cpu` and the other commands that run Megatron without a GPU call `enable`. A job on GPUs never does.

Megatron's model, DDP, optimizers and checkpointing run unchanged, and so does Transformer Engine's Python,
on the extension in `engine`. Megatron's local layers get Apex's fused weight-gradient accumulation, which is
their default on GPUs, and the modules in `emulation`.
"""

import argparse
import functools
import gc
import logging
import math
import os
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_sdc.errors import exit_with
from megatron_sdc.kernels import compiled
from megatron_sdc.lab.cpu import bridge, engine, fsdp, graphs
from megatron_sdc.mcore.compat import check_megatron, keep_loaded_counters, keep_loaders_off_the_generator

_FACTORIES = (
    *("tensor", "as_tensor", "empty", "zeros", "ones", "full", "arange", "eye", "rand", "randn", "randint"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "linspace", "randperm"),
)
_FACTORY_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
_NO_OPS = (
    "set_device",
    "synchronize",
    "empty_cache",
    "reset_peak_memory_stats",
    "is_current_stream_capturing",
)
_STREAMS = ("Stream", "Event", "stream", "current_stream", "default_stream")
_MEMORY = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
# Up to this many products, a BF16 matmul runs in FP32, which saves compiling a kernel for its shape.
_FEW_PRODUCTS = 2**21

# These replace those of Megatron's defaults that need a GPU's kernels.
_DEFAULTS = {
    "distributed_backend": "gloo",
    "transformer_impl": "local",
    "no_persist_layer_norm": True,
    "masked_softmax_fusion": False,
    "apply_rope_fusion": False,
}


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _replace(target: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


class _Inert:
    """A stand-in for a stream or an event. On CPU all work is finished when its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __getattr__(self, name: str) -> type["_Inert"]:
        return _Inert


def _on_cpu(device: object) -> object:
    is_cuda = type(device) is int or (isinstance(device, str | torch.device) and "cuda" in str(device))
    return "cpu" if is_cuda else device


def _redirected(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def call(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        return function(*args, **kwargs)

    return call


def _redirect_tensors() -> None:
    """Puts every tensor that is meant for a GPU, or for pinned memory, in plain CPU memory."""
    _replace(torch, **{name: _redirected(getattr(torch, name)) for name in _FACTORIES})
    _replace(Tensor, **{name: _redirected(getattr(Tensor, name)) for name in _FACTORY_METHODS})
    to = _redirected(Tensor.to)
    type_of = Tensor.type

    def type_as_on_cuda(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return type_of(self, *args, **kwargs)
        # The optimizer sorts parameters by names such as "torch.cuda.BFloat16Tensor".
        return type_of(self).replace(".", ".cuda.", 1)

    def stay(self: object, *args: Any, **kwargs: Any) -> object:
        return self

    def to_cpu(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # Transformer Engine moves an MXFP8 tensor to the GPU to dequantize it, and dequantizes it to move it.
        if not args and kwargs.keys() == {"device"} and _on_cpu(kwargs["device"]) == "cpu" and self.is_cpu:
            return self
        return to(self, *map(_on_cpu, args[:1]), *args[1:], **kwargs)

    _replace(Tensor, to=to_cpu, type=type_as_on_cuda, cuda=stay, pin_memory=stay, record_stream=_nothing)
    _replace(torch.nn.Module, cuda=stay)


@functools.cache
def _multiply_halves_in_fp32() -> torch.library.Library:
    """Makes half-precision matmuls sum in FP32 and round once, as on a GPU, while the returned library lives.

    Torch's own kernels for a CPU are 10 to 25 times slower in FP16, and in BF16 too without AVX-512. With
    that, they are compiled for each shape.
    """
    most_products = _FEW_PRODUCTS if torch.ops.mkldnn._is_mkldnn_bf16_supported() else math.inf

    def multiply(kernel: Any, keys: Any, *operands: Tensor, **scales: float) -> Any:
        *_, left, right = operands
        dtype = left.dtype
        is_slow = dtype is torch.float16 or (
            dtype is torch.bfloat16 and left.numel() * right.shape[-1] <= most_products
        )
        if not is_slow or any(operand.dtype is not dtype for operand in operands):
            return kernel.call_boxed(keys, *operands, **scales)
        return kernel.call_boxed(keys, *map(Tensor.float, operands), **scales).type_as(left)

    library = torch.library.Library("aten", "IMPL")
    # Torch warns when one of its kernels is replaced.
    with warnings.catch_warnings(action="ignore"):
        for name in ("mm", "addmm", "bmm", "baddbmm"):
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(multiply, kernel), "CPU", with_keyset=True)
    return library


def _answer_cuda_calls() -> None:
    from megatron.core.tensor_parallel import random as tracker

    properties = types.SimpleNamespace(major=9, minor=0, name="cpu", total_memory=0, multi_processor_count=1)
    _replace(torch.cuda, **dict.fromkeys(_NO_OPS, _nothing), **dict.fromkeys(_STREAMS, _Inert))
    _replace(torch.cuda, **dict.fromkeys((*_MEMORY, "device_memory_used"), lambda *args, **kwargs: 0))
    _replace(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing)
    # With no device at all, Megatron would skip its process groups and its RNG tracker.
    _replace(torch.cuda, current_device=lambda: 0, device_count=lambda: 1)
    _replace(torch.cuda, get_device_properties=lambda *args: properties)

    # Dropout draws from the CPU generator here, so that one stands in for the device's.
    def get_state(*args: Any, **kwargs: Any) -> Tensor:
        return torch.get_rng_state()

    def set_state(state: Tensor, *args: Any, **kwargs: Any) -> None:
        torch.set_rng_state(state)

    for module in (torch.cuda, torch.cuda.random):
        _replace(module, get_rng_state=get_state, set_rng_state=set_state)
    _replace(torch.cuda, manual_seed=torch.default_generator.manual_seed)
    _replace(tracker, _set_cuda_rng_state=set_state)
    logging.getLogger(tracker.__name__).addFilter(lambda record: "CPU RNG state" not in record.getMessage())


def _adapt_collectives() -> None:
    """Drops the arguments that name a GPU, and converts those that torch does not take."""
    init_process_group = dist.init_process_group
    all_to_all_single = dist.all_to_all_single
    barrier = dist.barrier

    def all_to_all(
        output: Tensor,
        input: Tensor,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        **kwargs: Any,
    ) -> Any:
        # Megatron passes the sizes as arrays, which this torch call takes only as lists.
        sizes = [None if s is None else [int(n) for n in s] for s in (output_split_sizes, input_split_sizes)]
        return all_to_all_single(output, input, sizes[0], sizes[1], **kwargs)

    _replace(dist, init_process_group=lambda *args, device_id=None, **kw: init_process_group(*args, **kw))
    _replace(dist, barrier=lambda *args, device_ids=None, **kw: barrier(*args, **kw))
    _replace(dist, all_to_all_single=all_to_all)
    # With a device, as for the engine's gathers of MXFP8, it would ask gloo for what only NCCL has.
    coalescing = dist._coalescing_manager
    _replace(dist, _coalescing_manager=lambda group=None, device=None, **kw: coalescing(group, **kw))


def _skip_collectives_of_one_rank() -> None:
    """Skips collectives in groups of one: a microbatch has a dozen, and gloo would hand each to a thread."""
    all_reduce = dist.all_reduce
    broadcast = dist.broadcast

    def is_needless(group: Any, async_op: bool) -> bool:
        is_alone = isinstance(group, dist.ProcessGroup) and group.size() == 1
        return is_alone and not async_op and group not in dist.distributed_c10d._world.pg_coalesce_state

    def reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
        return None if is_needless(group, async_op) else all_reduce(tensor, op, group, async_op)

    def send(tensor: Tensor, src: Any = None, group: Any = None, async_op: bool = False, **more: Any) -> Any:
        return None if is_needless(group, async_op) else broadcast(tensor, src, group, async_op, **more)

    _replace(dist, all_reduce=reduce, broadcast=send)


def _give_gloo_one_worker() -> None:
    """Gives each gloo group one worker thread in place of two.

    Two write the group's status with no lock, and may corrupt the heap if both finish at once. That can
    happen in an interleaved pipeline, which has the gradients of several chunks in flight.
    """
    gloo: Any = dist.ProcessGroupGloo
    initialize = gloo.__init__

    # Each device has a thread that wakes a hundred times a second, and Megatron makes dozens of groups.
    @functools.cache
    def shared_device() -> Any:
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        return gloo.create_device(interface=interface) if interface else gloo.create_default_device()

    def with_one_worker(group: Any, store: Any, rank: int, size: int, *rest: Any, **named: Any) -> None:
        if "timeout" in named:
            options = gloo._Options()
            options._devices = [shared_device()]
            options._timeout = named.pop("timeout")
            options._threads = 1
            rest = (options,)
        initialize(group, store, rank, size, *rest, **named)

    _replace(gloo, __init__=with_one_worker)


def _allow_uneven_gathers() -> None:
    """Pads gathers of unequal sizes, which gloo lacks and experts under tensor parallelism need."""
    all_gather = dist.all_gather

    def gather(outputs: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
        if async_op or all(output.shape == tensor.shape for output in outputs):
            return all_gather(outputs, tensor, group=group, async_op=async_op)
        padded = tensor.new_zeros(max(map(len, outputs)), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        received = [torch.empty_like(padded) for _ in outputs]
        all_gather(received, padded, group=group)
        for output, rows in zip(outputs, received, strict=True):
            output.copy_(rows[: len(output)])
        return None

    _replace(dist, all_gather=gather)


def _skip_gpu_set_up() -> None:
    """Gives Megatron's flags defaults that work on CPU, and skips the set-up that needs a GPU."""
    from megatron.training import arguments, training

    from megatron_sdc.mcore.wheel import use_built_helpers

    add_megatron_arguments = arguments.add_megatron_arguments
    validate_args = arguments.validate_args

    def with_cpu_defaults(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser = add_megatron_arguments(parser)
        parser.set_defaults(**_DEFAULTS)
        return parser

    def validate_for_cpu(args: argparse.Namespace, *rest: Any, **kwargs: Any) -> Any:
        if args.distributed_backend != "gloo":
            exit_with(f"--cpu needs --distributed-backend gloo, not {args.distributed_backend}")
        if args.fp8:
            args.transformer_impl = "transformer_engine"
        if args.transformer_impl not in ("local", "transformer_engine"):
            exit_with(
                f"--cpu needs --transformer-impl local or transformer_engine, not {args.transformer_impl}"
            )
        if args.transformer_impl != "local" and not engine.is_loaded():
            exit_with("--cpu loads Transformer Engine only if the command line has its flag, or --fp8-format")
        fsdp.set_connections(uses_fsdp=args.use_megatron_fsdp)
        if args.fine_grained_activation_offloading:
            # Megatron insists on it, to keep the engine's weights on the GPU.
            os.environ.setdefault("NVTE_CPU_OFFLOAD_V1", "1")
        return validate_args(args, *rest, **kwargs)

    _replace(arguments, add_megatron_arguments=with_cpu_defaults, validate_args=validate_for_cpu)
    _replace(
        training, initialize_megatron=functools.partial(training.initialize_megatron, allow_no_cuda=True)
    )
    _replace(training, set_jit_fusion_options=_nothing, warmup_training_kernels=_nothing)
    use_built_helpers()
    keep_loaders_off_the_generator(training)


def _emulate_fused_accumulation() -> None:
    from megatron.core.tensor_parallel import layers

    def accumulate(inputs: Tensor, output_gradient: Tensor, main_grad: Tensor) -> None:
        main_grad.addmm_(output_gradient.t().to(main_grad.dtype), inputs.to(main_grad.dtype))

    kernels = types.SimpleNamespace(wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate)
    _replace(layers, fused_weight_gradient_mlp_cuda=kernels, _grad_accum_fusion_available=True)


def _gather_weights_as_bytes() -> None:
    """Keeps gloo from garbling the gathers of FP8 and BF16 buckets that --fp8-param-gather coalesces."""
    from megatron.core.distributed import param_and_grad_buffer as buffers

    gather = buffers.dist_all_gather_func

    def gather_bytes(whole: Tensor, shard: Tensor, **options: Any) -> Any:
        return gather(whole.view(torch.uint8), shard.view(torch.uint8), **options)

    _replace(buffers, dist_all_gather_func=gather_bytes)


def _allow_offloading() -> None:
    """Lets fine-grained offloading copy activations away and free them, although they are on no GPU."""
    from megatron.core.pipeline_parallel import fine_grained_activation_offload as offload
    from megatron.core.pipeline_parallel import utils

    def is_activation(tensor: Tensor) -> bool:
        return not isinstance(tensor, torch.nn.Parameter)

    _replace(offload.ChunkOffloadHandler, _can_manage_tensor_for_offload=staticmethod(is_activation))
    _replace(utils, set_ideal_affinity_for_current_gpu=_nothing)


def _extend_local_layers() -> None:
    from megatron_sdc.lab.cpu.emulation import attention, mixers, norm, rotary

    attention.enable()
    mixers.enable()
    norm.enable()
    rotary.enable()


def _make_torch_adam_resumable() -> None:
    """Lets the distributed optimizer resume with torch's AdamW, its fallback without Apex or TE.

    With AdamW it cannot describe its state before the first step, which loading needs, and it loads one step
    counter that all parameters share and each of them increments.
    """
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    state_dict = DistributedOptimizer.state_dict
    load_state_dict = DistributedOptimizer.load_state_dict

    def state_dict_at_any_time(self: Any) -> Any:
        if not self.optimizer.state:
            for parameter in (p for group in self.optimizer.param_groups for p in group["params"]):
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[parameter] = {"step": torch.tensor(0.0), **moments}
        return state_dict(self)

    def load_with_own_counters(self: Any, saved: Any) -> None:
        load_state_dict(self, saved)
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    _replace(DistributedOptimizer, state_dict=state_dict_at_any_time, load_state_dict=load_with_own_counters)
    keep_loaded_counters(DistributedOptimizer)


def enable(*, with_engine: bool = False) -> None:
    """Turns CPU mode on for the rest of the process, and loads Transformer Engine if it is wanted.

    `sys.argv` may ask for that too. Raises SDCError if Megatron or the engine is missing or unsupported.
    """
    if with_engine or engine.is_asked_for(sys.argv) or engine.would_be_imported():
        engine.load()
    _enable()


@functools.cache
def _enable() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    # Megatron's fused operations are torch.compile functions, which on CPU would need a C++ compiler.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    # Megatron must be imported while CUDA is truly absent. Garbage collection would be a sixth of the time.
    gc.disable()
    try:
        check_megatron()
    finally:
        gc.enable()
    _redirect_tensors()
    if torch.__version__ >= "2.9":
        _multiply_halves_in_fp32()
    _answer_cuda_calls()
    _adapt_collectives()
    _skip_collectives_of_one_rank()
    _give_gloo_one_worker()
    _allow_uneven_gathers()
    _skip_gpu_set_up()
    _emulate_fused_accumulation()
    _extend_local_layers()
    fsdp.enable()
    _allow_offloading()
    bridge.enable()
    if engine.is_loaded():
        engine.answer_cuda_calls()
        _gather_weights_as_bytes()
    else:
        _make_torch_adam_resumable()
    graphs.enable()
    compiled.is_wanted = True

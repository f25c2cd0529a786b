"""A stand-in for CUDA graphs, which Megatron's and Transformer Engine's own code captures and replays.

A capture notes each of torch's operators and each of the engine's kernels with the memory that it uses, and
leaves all memory and all generators as they were. A replay runs just those again, on the same memory, so no
Python of the model runs in it. Graphs share no pool, and streams are not modelled.
"""

import contextlib
import copy
import functools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from megatron_sdc.checks.replay.operators import call_site
from megatron_sdc.lab.cpu import engine
from megatron_sdc.mcore.patch import patched

_TRANSFERS = ("send", "recv_")
_capturing: list["_Capture"] = []


def _is_quantized(value: object) -> bool:
    return hasattr(value, "_fp8_dtype")


def _tensors(value: Any) -> Iterator[Tensor]:
    if _is_quantized(value) or hasattr(value, "rowwise_usage"):
        yield from (part for _, part in sorted(vars(value).items()) if isinstance(part, Tensor))
    elif isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)


def _pinned(value: Any) -> Any:
    """Returns the value as a kernel has it: each tensor is an address, which no later Python can change."""
    if _is_quantized(value):
        parts = {name: _pinned(part) for name, part in vars(value).items()}
        return types.SimpleNamespace(**parts | {"size": functools.partial(torch.Size, value.size())})
    if hasattr(value, "rowwise_usage"):
        quantizer = copy.copy(value)
        vars(quantizer).update({name: _pinned(part) for name, part in vars(value).items()})
        return quantizer
    if isinstance(value, Tensor):
        alias = torch.empty(0, dtype=value.dtype)
        return alias.set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())
    if type(value) in (list, tuple):
        return type(value)(map(_pinned, value))
    return {name: _pinned(part) for name, part in value.items()} if type(value) is dict else value


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _DeviceGenerator:
    """The device's generator, which has one of several states. Torch's default one does the drawing."""

    def __init__(self) -> None:
        self.active = torch.Generator()

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.default_generator, name)

    def clone_state(self) -> torch.Generator:
        return torch.Generator().set_state(torch.get_rng_state())

    def graphsafe_get_state(self) -> torch.Generator:
        return self.active.set_state(torch.get_rng_state())

    def graphsafe_set_state(self, state: torch.Generator) -> None:
        self.graphsafe_get_state()
        for capture in _capturing:
            capture.generators.setdefault(state, state.get_state())
            capture.work.append(functools.partial(self.graphsafe_set_state, state))
        torch.set_rng_state(state.get_state())
        self.active = state


_generator = _DeviceGenerator()


class _Capture(TorchDispatchMode):
    """Runs the work to learn its shapes, notes it, and takes it back."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.work: list[Callable[[], object]] = []
        self.first_generator = _generator.graphsafe_get_state()
        self.generators = {self.first_generator: self.first_generator.get_state()}
        self._storages: dict[int, tuple[torch.UntypedStorage, int]] = {}
        self._before: dict[int, torch.UntypedStorage | None] = {}
        self._transfers: dict[int, list[Any]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in kinds):
            return NotImplemented
        if func.namespace == "c10d":
            return self._communicate(func, args, kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            return self.launch(torch.clone, args[0])
        if func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
            return func(*args, **kwargs)
        return self.launch(func, *args, **kwargs)

    def launch(self, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = self._keep([args, kwargs])
        result = kernel(*args, **kwargs)
        for tensor in _tensors(result):
            self._before.setdefault(_memory(tensor), None)
        self._keep(result)
        # A kernel may have given an operand new memory, as a cast does to its transpose.
        given |= self._keep([args, kwargs])
        outputs = [_pinned(tensor) for tensor in _tensors(result)]
        args, kwargs = _pinned(args), _pinned(kwargs)
        read = result if isinstance(result, bool | int | float) else None
        place = "" if read is None else call_site(("megatron_sdc.lab.cpu.",))[1]

        def replay() -> None:
            self._wait_for(given)
            again = kernel(*args, **kwargs)
            if read is not None and again != read:
                raise RuntimeError(f"the capture has read a value on the host, at {place}")
            for output, new in zip(outputs, _tensors(again), strict=True):
                if _memory(output) not in given:
                    # A broadcasting copy would hide a shape that depends on the data.
                    output.copy_(new.view(output.shape))

        self.work.append(replay)
        return result

    def take_back(self) -> None:
        for key, (storage, size) in self._storages.items():
            # A graph's pool keeps what a schedule frees.
            if storage.nbytes() < size:
                storage.resize_(size)
            if (before := self._before[key]) is not None and before.nbytes() == storage.nbytes():
                storage.copy_(before)
        self._before.clear()
        for generator, state in self.generators.items():
            generator.set_state(state)
        torch.set_rng_state(_generator.active.get_state())

    def replay(self) -> None:
        for storage, size in self._storages.values():
            if storage.nbytes() < size:
                storage.resize_(size)
        outer = _generator.active
        _generator.graphsafe_set_state(self.first_generator)
        with torch.no_grad():
            for work in self.work:
                work()
        self._wait_for(set(self._transfers))
        _generator.graphsafe_set_state(outer)

    def _keep(self, values: Any) -> set[int]:
        """Holds on to the memory of these tensors, and copies what it held before the capture."""
        storages = {_memory(tensor): tensor.untyped_storage() for tensor in _tensors(values)}
        for key, storage in storages.items():
            self._storages[key] = storage, max(storage.nbytes(), self._storages.get(key, (None, 0))[1])
            if key not in self._before:
                self._before[key] = storage.clone()
        return set(storages)

    def _communicate(self, func: Any, args: Any, kwargs: Any) -> Any:
        given, is_transfer = self._keep([args, kwargs]), func.overloadpacket.__name__ in _TRANSFERS
        operands = _pinned(args)

        def start() -> Any:
            result = func(*operands, **kwargs)
            return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)

        def replay() -> None:
            self._wait_for(given)
            # Two stages may each send before they receive.
            if is_transfer:
                self._transfers[min(given)].append(start())
            else:
                start().wait()

        self.work.append(replay)
        if not is_transfer:
            # What it brings may serve as an index.
            start().wait()
        future: torch.futures.Future[None] = torch.futures.Future()
        future.set_result(None)
        done = vars(torch._C._distributed_c10d)["_create_work_from_future"](future).boxed()
        return (args[0], done) if len(func._schema.returns) > 1 else done

    def _wait_for(self, memory: set[int]) -> None:
        for key in memory & self._transfers.keys():
            for transfer in self._transfers.pop(key):
                transfer.wait()


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    captured: _Capture | None = None

    def replay(self) -> None:
        if self.captured is None:
            raise RuntimeError("the graph has not been captured")
        self.captured.replay()

    def reset(self) -> None:
        self.captured = None

    def register_generator_state(self, state: torch.Generator) -> None:
        pass

    def pool(self) -> tuple[int, int]:
        return 0, 0


def _is_cuda_in_a_capture(tensor: Tensor) -> bool:
    """Says yes to the engine as always, and to Megatron's validations, which a graph holds only on a GPU."""
    caller: str = sys._getframe(1).f_globals.get("__name__", "")
    return caller.startswith(("transformer_engine.", "megatron.core.rerun_state_machine"))


class Capturing:
    """Stands in for `torch.cuda.graph`."""

    def __init__(self, graph: Graph, *options: object, **named: object) -> None:
        self._graph = graph
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        capture = self._graph.captured = _Capture()
        _capturing.append(capture)
        self._stack.callback(capture.take_back)
        self._stack.callback(_capturing.pop)
        if engine.is_loaded():
            from megatron_sdc.lab.cpu.engine import extension

            self._stack.enter_context(patched(extension, launch=capture.launch))
        self._stack.enter_context(patched(Tensor, is_cuda=property(_is_cuda_in_a_capture)))
        self._stack.enter_context(capture)

    def __exit__(self, *exception: object) -> None:
        self._stack.close()


def defer_to_replays(work: Callable[[Tensor], object], tensor: Tensor) -> bool:
    """Makes `work` a part of the device during a capture: each replay runs it here. Else it returns False."""
    for capture in _capturing:
        with _disable_current_modes():
            capture.work.append(functools.partial(work, _pinned(tensor)))
    return bool(_capturing)


def enable() -> None:
    """Answers the calls for graphs and their generators. CPU mode calls it after its other answers."""
    from megatron.core.tensor_parallel import random as tracker
    from megatron.core.transformer import cuda_graphs

    def nothing(*args: object, **kwargs: object) -> None:
        return None

    def set_state(state: Tensor | torch.Generator, *args: object, **kwargs: object) -> None:
        if isinstance(state, torch.Generator):
            _generator.graphsafe_set_state(state)
        else:
            torch.set_rng_state(state)

    vars(torch.cuda).update(
        CUDAGraph=Graph,
        graph=Capturing,
        graph_pool_handle=Graph().pool,
        is_current_stream_capturing=lambda: bool(_capturing),
        default_generators=(_generator,),
        set_stream=nothing,
    )
    vars(torch._C).update(_cuda_beginAllocateCurrentThreadToPool=nothing, _cuda_endAllocateToPool=nothing)
    vars(tracker).update(_lazy_init=nothing, _set_cuda_rng_state=set_state)
    vars(cuda_graphs).update(_ensure_generator_state_is_cudagraph_safe=lambda generator: generator)
    memory_stats = torch.cuda.memory_stats

    def some_stats(*args: Any) -> Any:
        is_for_graphs = sys._getframe(1).f_globals is vars(cuda_graphs)
        return defaultdict(int) if is_for_graphs else memory_stats(*args)

    vars(torch.cuda).update(memory_stats=some_stats)
    if engine.is_loaded():
        # A weak reference is made from a GPU's address.
        for module in (cuda_graphs, sys.modules["transformer_engine.pytorch.graph"]):
            vars(module).update(make_weak_ref=lambda tensors: tensors, graph_pool_handle=Graph().pool)

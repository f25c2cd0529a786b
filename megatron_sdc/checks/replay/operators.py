"""Follows a replay operator by operator, and judges single operators against a more precise reference.

It sees what goes through torch's dispatcher, and knows no model. A kernel that is launched in another way,
as Transformer Engine's are, only shows as a tensor that no operator has written.
"""

import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves, tree_map

from megatron_sdc.kernels.fingerprint import fingerprint

MARGIN = 8
"""A result is wrong if its error is this many times what rounding the operands would change."""
# The relative error of one rounding. A healthy device may multiply FP32 operands in TF32.
_UNITS = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-11, torch.float64: 2**-40}
_PERTURBED_RUNS = 3
_MOST_DISPUTED_CALLS = 16
# A reference takes about half of this for each element. The rest is left for the replay itself.
_FREE_BYTES_FOR_AN_ELEMENT = 128


class Call(NamedTuple):
    """One call of an operator, with the fingerprints of its floating-point tensors."""

    label: str
    """The operator, its operands' shapes and a count. It is the same in any run of the same work."""
    inputs: list[int]
    writers: list[str | None]
    """For each input, the label of the call that last wrote its memory, if one has."""
    outputs: list[int]


class Dispute(NamedTuple):
    """A call whose result is to be judged, as it is when another call is reached."""

    label: str
    until: str
    has_equal_inputs: bool
    """Whether that other call has read the same on both devices, so that the difference began in it."""


def find_disputes(ours: Sequence[Call], theirs: Sequence[Call]) -> list[Dispute]:
    """Returns the first calls whose results differ, but for those that only pass on an earlier difference."""
    others, differing = {call.label: call for call in theirs}, set()
    disputes: list[Dispute] = []
    for call in ours:
        if (other := others.get(call.label)) is None or other.outputs == call.outputs:
            continue
        differing.add(call.label)
        pairs = zip(call.writers, call.inputs, other.inputs, strict=False)
        writers = [writer for writer, one, two in pairs if one != two]
        if differing.isdisjoint(writers):
            # An input may have been right when it was written, and have changed since.
            disputes += [Dispute(own, call.label, not writers) for own in (*writers, call.label) if own]
    return disputes[:_MOST_DISPUTED_CALLS]


def call_site(passed_over: tuple[str, ...]) -> tuple[str, str]:
    """Returns the module that has asked for the running operator, and its line or its autograd node.

    It passes over torch, but for its optimizers, and over the modules that begin with these names.
    """
    frame: Any = sys._getframe(1)
    while frame:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if function == "_engine_run_backward":
            break
        is_torch = module.startswith("torch.") and not module.startswith("torch.optim.")
        if not (is_torch or module.startswith(passed_over) or function == "__torch_dispatch__"):
            return module, f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
    node = torch._C._current_autograd_node()
    return "torch.autograd", node.name().rpartition("::")[2] if node else "backward"


def written_by(args: Sequence[Any], result: Any) -> list[Tensor]:
    """Returns the floating-point tensors that an operator has written. One with no result works in place."""
    return _floats(args[:1] if result is None else result)


def does_no_arithmetic(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    return operator.is_view or "empty" in name or name in ("_unsafe_view", "set_", "resize_", "record_stream")


def _floats(tree: Any) -> list[Tensor]:
    plain = (leaf for leaf in tree_leaves(tree) if type(leaf) in (Tensor, torch.nn.Parameter))
    return [leaf for leaf in plain if leaf.dtype in _UNITS and _has_memory(leaf)]


def _has_memory(tensor: Tensor) -> bool:
    """Returns False for a tensor that is empty, sparse, freed, or one of autograd's zeros without memory."""
    is_dense = tensor.layout is torch.strided and tensor.numel() > 0
    return is_dense and tensor.untyped_storage().nbytes() > 0 and tensor.data_ptr() != 0


class _Follower(_python_dispatch.TorchDispatchMode):
    """Labels each operator of a replay, and has `follow` run it. An error of its own only ends the watch."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts: Counter[str] = Counter()
        self._has_failed = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Has compiled functions run their compiled kernels, as they do in training."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._has_failed or func.namespace != "aten" or does_no_arithmetic(func):
            return func(*args, **kwargs)
        kind = f"{func} {[tuple(tensor.shape) for tensor in _floats((args, kwargs))]}"
        self._counts[kind] += 1
        afterwards: Callable[[list[Tensor]], None] | None = None
        with self._failing_softly():
            afterwards = self.before(f"{kind} {self._counts[kind]}", func, args, kwargs)
        result = func(*args, **kwargs)
        if afterwards is not None:
            with self._failing_softly():
                afterwards(written_by(args, result))
        return result

    def before(self, label: str, operator: Any, args: Any, kwargs: Any) -> Callable[[list[Tensor]], None]:
        """Runs before each call, and returns the function that gets what the call has written."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _failing_softly(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._has_failed = True


@contextlib.contextmanager
def beneath_other_modes(mode: _python_dispatch.TorchDispatchMode) -> Iterator[None]:
    """Enters a dispatch mode below any of the script's, so that it sees what the device really runs."""
    others = _python_dispatch._get_current_dispatch_mode_stack()
    with _python_dispatch._disable_current_modes(), mode, contextlib.ExitStack() as stack:
        for other in others:
            _python_dispatch._push_mode(other)
            stack.callback(_python_dispatch._pop_mode)
        yield


class OperatorLog(_Follower):
    """Fingerprints what each operator reads and writes on one device."""

    def __init__(self, key: int, device: torch.device) -> None:
        super().__init__()
        self._key = key
        self._device = device
        self._calls: list[tuple[str, list[Tensor], list[str | None], list[Tensor]]] = []
        self._writers: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()

    def before(self, label: str, operator: Any, args: Any, kwargs: Any) -> Callable[[list[Tensor]], None]:
        inputs = self._on_device(_floats((args, kwargs)))
        read = [fingerprint(tensor, self._key) for tensor in inputs]
        writers = [self._writers.get(tensor.untyped_storage()) for tensor in inputs]

        def afterwards(written: list[Tensor]) -> None:
            outputs = self._on_device(written)
            self._writers.update((tensor.untyped_storage(), label) for tensor in outputs)
            self._calls.append((label, read, writers, [fingerprint(t, self._key) for t in outputs]))

        return afterwards

    def calls(self) -> list[Call]:
        """Returns the calls, once the replay is over. It waits for the device."""
        held = [one for _, inputs, _, outputs in self._calls for one in (*inputs, *outputs)]
        values = iter(torch.stack(held).tolist() if held else ())
        return [
            Call(label, [next(values) for _ in inputs], writers, [next(values) for _ in outputs])
            for label, inputs, writers, outputs in self._calls
        ]

    def _on_device(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor for tensor in tensors if tensor.device == self._device]


class _Reference(NamedTuple):
    values: Tensor
    tolerance: Tensor


class OperatorJudge(_Follower):
    """Compares the results of the disputed calls with references, which it makes from their own operands."""

    def __init__(self, disputes: Sequence[Dispute]) -> None:
        super().__init__()
        self._disputes = disputes
        self._held: dict[str, list[tuple[Tensor, _Reference]]] = {}
        self.places: dict[str, str] = {}
        """The operator and the call site of each disputed call, by its label."""
        self.errors: list[float | None] = [None] * len(disputes)
        """For each dispute, its worst element's error as a multiple of the tolerance, if it was judged."""

    def before(self, label: str, operator: Any, args: Any, kwargs: Any) -> Callable[[list[Tensor]], None]:
        self._judge(label, is_earlier=True)
        if all(dispute.label != label for dispute in self._disputes) or not _has_room(
            _floats((args, kwargs))
        ):
            return lambda written: None
        self.places[label] = f"{operator.overloadpacket.__name__} at {call_site(('megatron_sdc.',))[1]}"
        results = None
        # Running an operator that draws would move the generator, and many have no kernel for FP64.
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            with contextlib.suppress(RuntimeError):
                results = _precise_results(operator, args, kwargs)

        def afterwards(written: list[Tensor]) -> None:
            # With no reference, only a later change of the result can be judged.
            runs = results or [[tensor.double().clone() for tensor in written]]
            self._held[label] = [
                (tensor, _reference(tensor.dtype, own)) for tensor, *own in zip(written, *runs, strict=True)
            ]
            self._judge(label, is_earlier=False)

        return afterwards

    def _judge(self, label: str, *, is_earlier: bool) -> None:
        for number, dispute in enumerate(self._disputes):
            is_due = dispute.until == label and (dispute.label != label) == is_earlier
            held = self._held.get(dispute.label)
            if is_due and held and all(_has_memory(tensor) for tensor, _ in held):
                self.errors[number] = max(_worst_error(*pair) for pair in held)
        waiting = {d.label for d, error in zip(self._disputes, self.errors, strict=True) if error is None}
        self._held = {label: held for label, held in self._held.items() if label in waiting}


def _has_room(operands: Sequence[Tensor]) -> bool:
    """Returns whether a reference fits. A replay that ran out of memory would leave its group waiting."""
    if not (on_gpu := [tensor for tensor in operands if tensor.is_cuda]):
        return True
    device = on_gpu[0].device
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (
        _FREE_BYTES_FOR_AN_ELEMENT * max(map(Tensor.numel, on_gpu))
        < torch.cuda.mem_get_info(device)[0] + cached
    )


def _precise_results(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> list[list[Tensor]]:
    """Returns the results in FP64: first of the operands as they are, and then of them a rounding off."""
    generators: dict[torch.device, torch.Generator] = {}

    def precise(value: Any, is_perturbed: bool) -> Any:
        if isinstance(value, torch.dtype) and value in _UNITS:
            return torch.float64
        if not isinstance(value, Tensor):
            return value
        if value.dtype not in _UNITS:
            return value.clone()
        copy = value.to(torch.float64, copy=True)
        if is_perturbed:
            generator = generators.setdefault(value.device, torch.Generator(value.device))
            unit = _UNITS[value.dtype]
            copy *= torch.empty_like(copy).uniform_(1 - unit, 1 + unit, generator=generator)
        return copy

    results = []
    for run in range(1 + _PERTURBED_RUNS):
        own_args, own_kwargs = tree_map(lambda value: precise(value, run > 0), (args, kwargs))  # noqa: B023
        results.append(written_by(own_args, operator(*own_args, **own_kwargs)))
    return results


def _reference(dtype: torch.dtype, results: Sequence[Tensor]) -> _Reference:
    """Returns the first result, with a tolerance from how far the others are from it."""
    exact, spread = results[0].double(), torch.zeros_like(results[0], dtype=torch.float64)
    for other in results[1:]:
        spread = spread.maximum((other - exact).abs().nan_to_num(0, 0))
    # A few runs may leave one element in place by chance, but not its whole row.
    typical = spread.mean(-1, keepdim=True) if spread.ndim else spread
    tolerance = MARGIN * (spread + typical + _UNITS[dtype] * exact.abs()) + torch.finfo(dtype).smallest_normal
    return _Reference(exact, tolerance)


def _worst_error(result: Tensor, reference: _Reference) -> float:
    values, tolerance = reference
    errors = ((result.double() - values).abs() / tolerance).nan_to_num(torch.finfo().max, torch.finfo().max)
    # Nothing is known of an element whose reference is not finite, or may overflow.
    return float(errors.where(values.abs() + tolerance < torch.finfo(result.dtype).max, 0).amax())

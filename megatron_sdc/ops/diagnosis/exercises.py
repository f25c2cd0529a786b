"""The preflight's work. It is the same on every device, down to the last bit of every operand.

It runs torch's kernels, and imports neither Megatron nor Transformer Engine.
"""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from megatron_sdc.checks.replay.known_matmuls import copies_exactly, multiplies_exactly
from megatron_sdc.checks.replay.trace import TensorTrace, TracePoint
from megatron_sdc.interfaces import Kernels
from megatron_sdc.kernels.fingerprint import derive_key, fingerprints
from megatron_sdc.kernels.sketch import sketch
from megatron_sdc.ops.diagnosis.comparison import compare
from megatron_sdc.ops.diagnosis.decision import Failures, Vote
from megatron_sdc.ops.diagnosis.devices import DeviceSet

# These count the runs in all. The long round tells a one-off fault from an intermittent one, and both from
# rare noise.
_SHORT_ROUND = 3
_LONG_ROUND = 24
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Rounding explains, as in training, a few units in the last place, and in FP32 what TF32 and long sums leave.
_ROUNDING = {"bf16": 2**-5, "fp16": 2**-7, "fp32": 2**-13, "fp8": 2**-5}
_LEAST_CAPABILITY = {"bf16": (8, 0), "fp8": (8, 9)}
_KEY = derive_key("preflight")
# The memory test fills this fraction of what is free.
_MEMORY_FRACTION = 0.9

type Results = Mapping[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Sizes:
    matmuls: Mapping[str, tuple[int, int, int]]
    """The tokens, inputs and outputs of each linear."""
    attention: tuple[int, int, int, int]
    """The batch, heads, sequence and features of the attention's operands."""
    rows: tuple[int, int]
    """The shape of the input of the norms, softmax and GELU."""
    pool: int
    """The number of random values that operands repeat. It is prime, so that no two rows are alike."""
    memory_block: int
    """The number of 32-bit words in each block of the memory test."""


# Each result has thousands of tiles, so every SM computes many. The work is meant to take seconds.
_ON_GPU = Sizes(
    matmuls={"square": (8192, 8192, 8192), "wide": (4096, 4096, 14336), "ragged": (4112, 2064, 6160)},
    attention=(2, 32, 2048, 128),
    rows=(16384, 4096),
    pool=1_000_003,
    memory_block=1 << 26,
)
_ON_CPU = Sizes(
    matmuls={"square": (64, 64, 64), "wide": (32, 32, 112), "ragged": (48, 16, 80)},
    attention=(1, 2, 32, 16),
    rows=(64, 64),
    pool=10_007,
    memory_block=1 << 14,
)


@dataclass(frozen=True)
class Exercise:
    name: str
    precision: str
    work: Callable[[], Results]

    @property
    def kernels(self) -> Kernels:
        return Kernels(drift=_ROUNDING[self.precision])


class ExerciseSuite:
    """All devices list the same exercises. One that a model of GPU cannot do gives no results there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sizes = sizes = _ON_GPU if device.type == "cuda" else _ON_CPU
        # Uniform values from the host depend neither on the device's generator nor on how a logarithm rounds.
        generator = torch.Generator().manual_seed(0)
        self._pool = (torch.rand(sizes.pool, generator=generator) - 0.5) * 4
        works: dict[tuple[str, str], Callable[[], Results]] = {}
        for precision, dtype in _DTYPES.items():
            for name, shape in sizes.matmuls.items():
                works[f"{name}_matmul", precision] = functools.partial(self._matmul, dtype, *shape)
            for name, work in (("attention", self._attention), ("norms", self._norms)):
                works[name, precision] = functools.partial(work, dtype)
        works["square_matmul", "fp8"] = self._fp8_matmul
        self.exercises = [
            Exercise(f"{precision}.{name}", precision, work) for (name, precision), work in works.items()
        ]

    def run(self, exercise: Exercise) -> TensorTrace:
        if not self._supports(exercise.precision):
            return TensorTrace([], torch.zeros(0, dtype=torch.int64), {})
        results = exercise.work()
        points = [TracePoint(name, collectives=0, is_shared=False, is_noisy=False) for name in results]
        sketches = {name: sketch(result) for name, result in results.items()}
        return TensorTrace(points, fingerprints(list(results.values()), _KEY), sketches).to_cpu()

    def wrong_answers(self, seed: int) -> Iterator[str]:
        """Runs each known-answer test once, and yields the names of those that fail."""
        tokens, inputs, outputs = self._sizes.matmuls["wide"]
        # The tests read only these attributes of a model and of a linear.
        model: Any = SimpleNamespace(device=self._device, token_shape=(tokens, 1))
        for precision, dtype in _DTYPES.items():
            weight = torch.empty(outputs, inputs, dtype=dtype, device="meta")
            linear: Any = SimpleNamespace(weight=weight, multiply=_products, is_fp8=False)
            if self._supports(precision) and not multiplies_exactly(model, linear, seed):
                yield f"the {precision} small-integer test"
            if self._supports(precision) and not copies_exactly(model, linear, seed):
                yield f"the {precision} copy test"
        if not self._passes_memory_test(seed):
            yield "the memory test"

    def _supports(self, precision: str) -> bool:
        least = _LEAST_CAPABILITY.get(precision, (0, 0))
        return self._device.type != "cuda" or torch.cuda.get_device_capability(self._device) >= least

    def _operands(self, dtype: torch.dtype, *shapes: Sequence[int]) -> list[Tensor]:
        """Makes operands afresh for every run, so that one flip in an operand counts as one mistake."""
        pool = self._pool.to(self._device).to(dtype)
        return [
            pool.roll(1009 * number).repeat(math.prod(shape) // len(pool) + 1)[: math.prod(shape)].view(shape)
            for number, shape in enumerate(shapes)
        ]

    def _matmul(self, dtype: torch.dtype, tokens: int, inputs: int, outputs: int) -> Results:
        given, weight, gradient = self._operands(
            dtype, (tokens, inputs), (outputs, inputs), (tokens, outputs)
        )
        results = _products(given / 16, weight, gradient / 16)
        return dict(zip(("output", "input_grad", "weight.grad"), results, strict=True))

    def _fp8_matmul(self) -> Results:
        tokens, inputs, outputs = self._sizes.matmuls["square"]
        operands = self._operands(torch.float32, (tokens, inputs), (outputs, inputs))
        given, weight = (operand.to(torch.float8_e4m3fn) for operand in operands)
        scale = torch.ones((), device=self._device)
        return {"output": torch._scaled_mm(given, weight.t(), scale, scale, out_dtype=torch.bfloat16)}

    def _attention(self, dtype: torch.dtype) -> Results:
        *inputs, gradient = self._operands(dtype, *[self._sizes.attention] * 4)
        query, key, value = (tensor.detach().requires_grad_() for tensor in inputs)
        output = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        # The query's gradient comes last, since fused kernels add it up in no fixed order.
        gradients = torch.autograd.grad(output, (value, key, query), gradient)
        return {"output": output} | dict(
            zip(("value_grad", "key_grad", "query_grad"), gradients, strict=True)
        )

    def _norms(self, dtype: torch.dtype) -> Results:
        rows = self._sizes.rows
        given, gradient, weight = self._operands(dtype, rows, rows, rows[1:])
        given = given.detach().requires_grad_()
        results = {}
        for name, output in {
            "layer_norm": functional.layer_norm(given, rows[1:], weight),
            "rms_norm": functional.rms_norm(given, rows[1:], weight),
            "softmax": functional.softmax(given, -1),
            "gelu": functional.gelu(given),
        }.items():
            results[f"{name}.output"] = output
            results[f"{name}.input_grad"] = torch.autograd.grad(output, given, gradient)[0]
        return results

    def _passes_memory_test(self, seed: int) -> bool:
        """Fills most of the free memory and reads it back, once with a pattern and once with its inverse."""
        size = self._sizes.memory_block
        count = 4
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            # Four blocks stay free for the pattern, and for comparing with it.
            count = int(_MEMORY_FRACTION * torch.cuda.mem_get_info(self._device)[0]) // (4 * size) - 4
        pattern = torch.arange(size, dtype=torch.int32, device=self._device).mul_(1_540_483_477).add_(seed)
        blocks: list[Tensor] = []
        with contextlib.suppress(torch.OutOfMemoryError):
            while len(blocks) < count:
                blocks.append(torch.empty_like(pattern))
        del blocks[-1:]
        for _ in range(2):
            for number, block in enumerate(blocks):
                torch.bitwise_xor(pattern, number, out=block)
            if not all(torch.equal(block, pattern ^ number) for number, block in enumerate(blocks)):
                return False
            pattern.bitwise_not_()
        return True


def run_rounds(devices: DeviceSet, suite: ExerciseSuite) -> tuple[list[Vote], Failures]:
    """Runs a short round, and a long one only if something is amiss. All ranks call this together.

    Returns the votes on all exercises and every rank's wrong known answers, the same on all ranks.
    """
    runs: dict[str, list[TensorTrace]] = {exercise.name: [] for exercise in suite.exercises}
    votes: dict[str, list[Vote]] = {}
    own_failures: Counter[str] = Counter()
    due = suite.exercises
    for seeds in (range(_SHORT_ROUND), range(_SHORT_ROUND, _LONG_ROUND)):
        with devices.all_or_none("do the preflight's work"):
            for seed in seeds:
                for exercise in due:
                    runs[exercise.name].append(suite.run(exercise))
                own_failures.update(suite.wrong_answers(seed))
            # NCCL allocates outside torch's cache, which the memory test has filled.
            torch.cuda.empty_cache()
        for exercise in due:
            name = exercise.name
            votes[name], _ = compare(devices, runs[name], exercise.kernels, f"{name}.")
        failures = devices.world.gather(own_failures)
        due = [exercise for exercise in due if any(vote.differing for vote in votes[exercise.name])]
        if not due and not any(failures.values()):
            break
    return [vote for by_kind in votes.values() for vote in by_kind], failures


def _products(
    inputs: Tensor, weight: Tensor, output_gradient: Tensor, accumulated: float = 0.0
) -> Sequence[Tensor]:
    """Returns a linear's three matmuls, as `Linear.multiply` does. None of them accumulates."""
    rows, row_gradients = inputs.flatten(0, -2), output_gradient.flatten(0, -2)
    pairs = (inputs, weight.t()), (output_gradient, weight), (row_gradients.t(), rows)
    return [torch.matmul(left, right) for left, right in pairs]

"""The hooks that record the trace of one forward and backward pass through a layer or a model chunk."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from megatron_sdc.checks.hooks import first_tensor, is_bias
from megatron_sdc.checks.replay.tolerance import Tolerances
from megatron_sdc.checks.replay.trace import ACCUMULATED, SENT, TensorTrace, TracePoint
from megatron_sdc.interfaces import Cast, ModelAdapter
from megatron_sdc.kernels.fingerprint import fingerprint
from megatron_sdc.kernels.sketch import sketch


class TraceHooks:
    """Records the trace of one run. An audit uses one for the real pass, and a new one for each replay.

    It reads the output and the input gradients of each module that the model names for tracing, the weight
    gradients and their buffers, and all that the rank puts into a model-parallel collective. Of an FP8 linear
    it also reads the operands, which tell a difference that a cast has amplified from one that the linear has
    made. It changes none of them.
    """

    def __init__(
        self,
        model: ModelAdapter,
        key: int,
        tolerances: Tolerances,
        *,
        sketch_all: bool,
        reference: TensorTrace | None = None,
        windows: Mapping[str, slice] | None = None,
    ) -> None:
        """Every point gets a fingerprint under `key`. Noisy points get a sketch too, or all if `sketch_all`.

        With a `reference`, only points that differ from it are sketched. The CPU then waits at each point.
        With `windows`, only those parts of the gradient buffers are read, by their parameters' names.
        """
        self.collectives = 0
        """The number of the model-parallel group's collectives so far."""
        self.is_paused = False
        """While the caller sets it, forwards and collectives belong to other work and are not recorded."""
        self._model = model
        self._key = key
        self._tolerances = tolerances
        self._sketch_all = sketch_all
        self._windows = windows
        self._reference = reference.fingerprints_by_name() if reference else {}
        self._points: list[TracePoint] = []
        self._fingerprints: list[Tensor] = []
        self._sketches: dict[str, Tensor] = {}
        self._name_counts: Counter[str] = Counter()
        self._latest_name = "input"
        self._follows_noise = False
        """True once a noisy tensor has been read that later ones may be computed from."""
        self._follows_sum = False
        """True from a collective that sums over ranks until the next activation or its gradient is read."""
        self._has_ended = False
        self._error: Exception | None = None

    @contextlib.contextmanager
    def attached_to(self, root: nn.Module) -> Iterator[None]:
        """Attaches the hooks to a layer or a model chunk for the duration of the context."""
        linears = self._model.linears
        casts = {linears[n].module: cast for n, cast in self._model.kernels.casts.items() if n in linears}
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self._model.watching_collectives(self._on_collective))
            for name, module in self._model.traced_modules(root).items():
                cast = casts.get(module)
                if cast is Cast.OPERANDS:
                    hook = functools.partial(self._before_forward, name.removesuffix("output") + "input")
                    hooks.enter_context(module.register_forward_pre_hook(hook))
                hook = functools.partial(self._after_forward, name, cast is not None)
                hooks.enter_context(module.register_forward_hook(hook))
            for name, parameter in self._model.traced_parameters(root).items():
                hook = functools.partial(self._on_weight_gradient, name, parameter)
                hooks.enter_context(parameter.register_hook(hook))
            hooks.enter_context(self._model.watching_accumulation(root, self._on_accumulation))
            yield

    def read(self, name: str, tensor: Tensor | None) -> None:
        """Records a tensor that later ones may be computed from. Work that has no modules calls it itself."""
        if tensor is None:
            return
        crossed_ranks = self._follows_hidden_collective(name)
        if crossed_ranks:
            self.collectives += 1
        self._latest_name = name
        self._follows_noise |= self._add_point(name, tensor, is_shared=crossed_ranks or self._follows_sum)
        self._follows_sum = False

    def end(self) -> None:
        """Records no more points. Collectives are still counted."""
        self._has_ended = True

    def get_trace(self) -> TensorTrace:
        """Returns the trace, once the run is over. Raises any error that a hook had to hold back."""
        if self._error:
            raise self._error
        if self._points:
            fingerprints = torch.stack(self._fingerprints)
        else:
            fingerprints = torch.zeros(0, dtype=torch.int64, device=self._model.device)
        return TensorTrace(self._points, fingerprints, self._sketches)

    def _before_forward(self, input_name: str, _: nn.Module, inputs: Sequence[object]) -> None:
        if not self.is_paused:
            self.read(input_name, first_tensor(inputs))

    def _after_forward(
        self, output_name: str, is_fp8: bool, _: nn.Module, inputs: Sequence[object], outputs: object
    ) -> None:
        if self.is_paused:
            return
        output = first_tensor(outputs)
        self.read(output_name, output)
        if not torch.is_grad_enabled():
            return
        if is_fp8 and output is not None and output.requires_grad:
            output.register_hook(functools.partial(self.read, f"{output_name}_grad"))
        prefix = output_name[: output_name.rfind(".") + 1]
        # Attention has three inputs, and whichever gradient comes first must be seen first.
        with_gradient = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
        for number, value in enumerate(with_gradient):
            value.register_hook(functools.partial(self.read, f"{prefix}input{number or ''}_grad"))

    def _on_collective(self, contribution: Tensor, is_summed: bool) -> None:
        if self.is_paused:
            return
        name = self._latest_name + SENT
        self._follows_noise |= self._add_point(name, contribution, is_shared=self._follows_sum)
        self.collectives += 1
        self._follows_sum = is_summed

    def _on_weight_gradient(self, name: str, parameter: nn.Parameter, incoming: Tensor) -> None:
        # Nothing later in the pass is computed from a weight gradient, so its noise does not spread.
        point = f"{name}.grad"
        for gradient in self._model.produced_gradients(parameter, incoming):
            if (part := gradient if gradient is incoming else self._window(name, gradient)) is not None:
                self._add_point(point, part, is_shared=self._is_gradient_shared(point, parameter))

    def _on_accumulation(self, name: str, parameter: nn.Parameter) -> None:
        """Reads the buffer. In a first microbatch that was zero before, so this covers its zeroing too."""
        point, gradient = name + ACCUMULATED, self._window(name, vars(parameter)["main_grad"])
        if gradient is not None and point not in self._tolerances.uncomparable:
            is_shared = self._is_gradient_shared(point, parameter)
            self._add_point(point, gradient, is_shared=is_shared, may_round=is_bias(name))

    def _window(self, name: str, buffer: Tensor) -> Tensor | None:
        if self._windows is None:
            return buffer
        return buffer.view(-1)[self._windows[name]] if name in self._windows else None

    def _is_gradient_shared(self, name: str, parameter: nn.Parameter) -> bool:
        # A matrix's gradient is computed beside the input gradient's sum. A fused norm's is computed from it.
        return (self._follows_sum and parameter.dim() < 2) or self._follows_hidden_collective(name)

    def _follows_hidden_collective(self, name: str) -> bool:
        """Returns whether the tensor may have crossed ranks in a collective that no hook sees."""
        return any(part in name for part in self._model.kernels.hidden_collectives)

    def _add_point(self, name: str, tensor: Tensor, *, is_shared: bool, may_round: bool = False) -> bool:
        """Adds a point to the trace, unless that has ended. Returns whether it added a noisy one."""
        # Activation recomputation runs a module twice.
        self._name_counts[name] += 1
        if self._name_counts[name] > 1:
            name = f"{name}#{self._name_counts[name]}"
        if name in self._tolerances.uncomparable:
            self._has_ended = True
        if self._has_ended:
            return False

        is_noisy = may_round or self._follows_noise or self._tolerances.is_noisy(name)
        # This runs inside the real pass, which must not fail for the sake of a trace.
        try:
            own = fingerprint(tensor, self._key)
            matches_reference = name in self._reference and self._reference[name] == int(own)
            if (is_noisy or self._sketch_all) and not matches_reference:
                self._sketches[name] = sketch(tensor)
            self._fingerprints.append(own)
            self._points.append(TracePoint(name, self.collectives, is_shared, is_noisy))
        except Exception as error:
            self._error = error.with_traceback(None)
            self._has_ended = True
        return is_noisy

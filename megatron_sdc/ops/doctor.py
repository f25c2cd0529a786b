"""`megatron-sdc doctor`: whether protection can run here, and what it would do for a given job."""

import argparse
import importlib.metadata
import platform
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megatron_sdc import __version__
from megatron_sdc.errors import SDCError

_MOST_RANKS = 2**20
# The optional distributions, and what a user loses without each.
_OPTIONAL = {
    "triton": "no checks on a GPU",
    "megatron-bridge": "no NeMo",
    "nvidia-resiliency-ext": "no ft_launcher",
    "numba": "slower checks on a CPU",
}


class _Line(NamedTuple):
    name: str
    state: str
    is_problem: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, metavar="N", help="the job's number of GPUs")
    parser.add_argument("--ranks-per-node", type=int, default=8, metavar="N", help="default: 8")
    parser.add_argument("--model", default="", metavar="CLASS", help="the model's class, such as BertModel")
    parser.add_argument("--cpu", action="store_true", help="for a job under `run --cpu`")
    parser.add_argument("flags", nargs="*", metavar="-- FLAGS", help="the job's Megatron and --sdc flags")


def main(options: argparse.Namespace) -> int:
    if bool(options.flags) != (options.ranks is not None):
        raise SDCError("a job takes both --ranks and its flags: megatron-sdc doctor --ranks N -- FLAGS")
    for flag, ranks in (("--ranks", options.ranks), ("--ranks-per-node", options.ranks_per_node)):
        if ranks is not None and not 1 <= ranks <= _MOST_RANKS:
            raise SDCError(f"{flag} must be from 1 to {_MOST_RANKS}, not {ranks}")
    # Megatron warns of each GPU library that it lacks, and so do the lines below.
    warnings.simplefilter("ignore")
    problems = 0
    for line in _examine(options.flags, is_on_cpu=options.cpu):
        state = line.state
        if line.is_problem:
            state = f"PROBLEM: {state}"
            problems += 1
        print(f"{line.name:<22} {state}", flush=True)
    if options.flags and not problems:
        from megatron_sdc.ops.estimate import estimate

        lines = estimate(
            options.flags,
            options.ranks,
            options.ranks_per_node,
            is_on_cpu=options.cpu,
            model_class=options.model,
        )
        print("", *lines, sep="\n")
    return 1 if problems else 0


def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _examine(flags: Sequence[str], *, is_on_cpu: bool) -> Iterator[_Line]:
    """Yields each line as soon as it is known. A broken torch or Megatron is a line, not a traceback."""
    yield _Line("megatron-sdc", __version__)
    yield _Line("python", platform.python_version())
    try:
        import torch
    except (ImportError, OSError) as error:
        yield _Line("torch", f"cannot import it ({error})", is_problem=True)
        return
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    yield _Line("torch", f"{torch.__version__}, {cuda}")
    from megatron_sdc.lab.cpu import engine

    needs_source = is_on_cpu and engine.is_asked_for(flags)
    yield _megatron(is_on_cpu=is_on_cpu, with_engine=needs_source and engine.is_present())
    yield _engine(is_on_cpu=is_on_cpu, needs_source=needs_source)
    for name, loss in _OPTIONAL.items():
        yield _Line(name, _installed(name) or f"not installed: {loss}")
    from megatron_sdc.kernels.verification import private_triton_cache

    # With one cache for all GPUs, each kernel is compiled once.
    with private_triton_cache():
        yield from _kernels()


def _megatron(*, is_on_cpu: bool, with_engine: bool) -> _Line:
    from megatron_sdc.mcore import compat

    try:
        if is_on_cpu:
            from megatron_sdc.lab.cpu import mode as cpu_mode

            cpu_mode.enable(with_engine=with_engine)
        compat.check_megatron()
    except SDCError as error:
        return _Line("megatron-core", str(error), is_problem=True)
    return _Line("megatron-core", compat.caution() or f"{compat.version()}, a tested release")


def _engine(*, is_on_cpu: bool, needs_source: bool) -> _Line:
    """Says which Transformer Engine a job would get. CPU mode prefers its own folder's."""
    from megatron_sdc.lab.cpu import engine

    name = "transformer-engine"
    if is_on_cpu and not engine.is_present():
        return _Line(name, str(engine.missing()), is_problem=needs_source)
    sources = importlib.metadata.distributions(name=name, path=[str(engine.folder())])
    source = next((f"{found.version} in {engine.folder()}" for found in sources), None)
    if is_on_cpu:
        return _Line(name, f"{source or _installed(name) or 'an unknown release'}, on CPU mode's kernels")
    for_cpu = f"; --cpu finds {source}" if source else ""
    return _Line(
        name, _installed(name) or f"not installed: no FP8, and only --transformer-impl local{for_cpu}"
    )


def _kernels() -> Iterator[_Line]:
    """Runs the kernels on each visible GPU, or on the CPU if there is none."""
    import torch

    from megatron_sdc.kernels.verification import verify_kernels

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for device in [torch.device("cuda", index) for index in range(gpus)] or [torch.device("cpu")]:
        name = f"kernels on {device}"
        try:
            verify_kernels(device)
        except SDCError as error:
            yield _Line(name, str(error), is_problem=True)
            continue
        if gpus:
            yield _Line(name, f"{torch.cuda.get_device_name(device)}: the CPU's results")
        else:
            yield _Line(name, "they run; no GPU is visible")

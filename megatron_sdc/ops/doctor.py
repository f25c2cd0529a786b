"""`megatron-sdc doctor`: whether protection can run here, and what it would do for a given job."""

import argparse
import importlib.metadata
import platform
import warnings
from collections.abc import Iterator

from megatron_sdc import __version__
from megatron_sdc.errors import SDCError

_MOST_RANKS = 2**20
# Distributions, and what goes without each.
_OPTIONAL = {
    "transformer-engine": "no FP8, and only --transformer-impl local",
    "triton": "no fingerprints on a GPU",
    "megatron-bridge": "no NeMo",
    "nvidia-resiliency-ext": "no ft_launcher",
    "numba": "slower checks on a CPU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, metavar="N", help="the job's number of GPUs")
    parser.add_argument("--ranks-per-node", type=int, default=8, metavar="N", help="default: 8")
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
    for name, state, is_sound in _examine(is_on_cpu=options.cpu):
        print(f"{name:<22} {state if is_sound else f'PROBLEM: {state}'}", flush=True)
        problems += not is_sound
    if options.flags and not problems:
        from megatron_sdc.ops.estimate import forecast

        lines = forecast(options.flags, options.ranks, options.ranks_per_node, is_on_cpu=options.cpu)
        print("", *lines, sep="\n")
    return int(problems > 0)


def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _examine(*, is_on_cpu: bool) -> Iterator[tuple[str, str, bool]]:
    yield "megatron-sdc", __version__, True
    yield "python", platform.python_version(), True
    try:
        import torch
    except (ImportError, OSError) as error:
        yield "torch", f"cannot import it ({error})", False
        return
    yield (
        "torch",
        f"{torch.__version__}, {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'no CUDA'}",
        True,
    )
    yield "megatron-core", *_megatron(is_on_cpu=is_on_cpu)
    for name, loss in _OPTIONAL.items():
        yield name, _installed(name) or f"not installed: {loss}", True

    from megatron_sdc.kernels.fingerprint import verify_device

    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    for device in [torch.device("cuda", index) for index in gpus] or [torch.device("cpu")]:
        try:
            verify_device(device)
        except SDCError as error:
            yield f"kernels on {device}", str(error), False
        else:
            state = (
                f"{torch.cuda.get_device_name(device)}: the CPU's fingerprints"
                if gpus
                else "they run; no GPU is visible"
            )
            yield f"kernels on {device}", state, True


def _megatron(*, is_on_cpu: bool) -> tuple[str, bool]:
    from megatron_sdc.lab.cpu import mode as cpu_mode
    from megatron_sdc.mcore import compat

    try:
        if is_on_cpu:
            cpu_mode.enable()
        compat.check_megatron()
    except SDCError as error:
        return str(error), False
    return compat.caution() or f"{compat.version()}, a tested release", True

"""Starts `preflight` and `diagnose` as real processes, and gives single devices faults and quirks."""

import contextlib
import functools
import os
import sys

import torch

from helpers import jobs, processes
from megatron_sdc import cli
from megatron_sdc.lab.faults.injector import Injector
from megatron_sdc.lab.faults.spec import parse_fault
from megatron_sdc.lab.launcher import held_port

_armed = contextlib.ExitStack()


def _site(spec, place):
    site = Injector().add(parse_fault(f"rank={os.environ['SLURM_PROCID']},{spec}"), place)
    site.begin_step(1)
    return site


def _after(owner, name, change):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: change(function(*args, **kwargs)))


def faulty(function, spec):
    """Corrupt what `matmul`, or a function of torch.nn.functional, returns in the preflight."""
    site = _site(spec, function)

    def corrupt(result):
        site.visit(result)
        return result

    _after(torch if function == "matmul" else torch.nn.functional, function, corrupt)


def matmul_in_halves():
    """Sum each matmul in two halves, which rounds as another autotuned kernel would."""
    whole = torch.matmul
    torch.matmul = lambda a, b: sum(map(whole, a.chunk(2, -1), b.chunk(2, 0)))


def linears_in_halves():
    from megatron.core.tensor_parallel import layers

    whole = layers._linear_forward

    def in_halves(inputs, weight, bias, dtype):
        return sum(
            whole(a, b, None, dtype) for a, b in zip(inputs.chunk(2, -1), weight.chunk(2, -1), strict=True)
        )

    layers._linear_forward = in_halves


def other_model():
    """Pose as another model of device, which gives other numbers, as GPUs do with dropout."""
    torch.backends.cpu.get_cpu_capability = lambda: "other"
    _after(torch.nn.functional, "gelu", lambda result: result * 2)


@functools.cache
def _noise():
    return torch.Generator().manual_seed(int(os.environ["SLURM_PROCID"]))


def _jitter(values):
    unit = torch.finfo(values.dtype).eps * torch.randn(values.shape, generator=_noise())
    return (values.float() * (1 + unit)).to(values.dtype)


def noisy_attention():
    _after(torch.nn.functional, "scaled_dot_product_attention", _jitter)


def _once_rebuilt(action):
    from megatron_sdc.ops.diagnosis.rebuild import RebuiltModel

    build = RebuiltModel.__init__

    def build_and_act(model, *args):
        _armed.close()
        build(model, *args)
        action(model)

    RebuiltModel.__init__ = build_and_act


def faulty_linear(spec):
    """Arm the injector's own fault site in the linear that a diagnosis rebuilds."""
    from megatron_sdc.lab.faults.linear_sites import armed

    def arm(model):
        site = _site(spec, "a linear")
        (module,) = (
            linear.module for name, linear in model.linears.items() if name.endswith(site.fault.module)
        )
        _armed.enter_context(armed({module: [site]}, set()))

    _once_rebuilt(arm)


def _on_attention(hook, model):
    for layer in model.layers.values():
        layer.self_attention.core_attention.register_forward_hook(lambda _, inputs, output: hook(output))


def faulty_attention(spec):
    _once_rebuilt(functools.partial(_on_attention, _site(spec, "attention").visit))


def noisy_layer():
    _once_rebuilt(functools.partial(_on_attention, _jitter))


def _rank(folder, environment, words, quirks):
    os.chdir(folder)
    os.environ.update(environment)
    processes.log_to(f"log-{environment['SLURM_PROCID']}.txt")
    for name, *arguments in quirks:
        globals()[name](*arguments)
    sys.exit(cli.main(words))


def run(folder, command, *words, ranks=3, quirks=None, as_srun=False, with_engine=False):
    """Run a command with `--dir` and `--ledger` in `folder`. `quirks` has, by rank, calls into this file."""
    jobs.prepare(folder)
    words = [command, *map(str, words), "--cpu", "--dir", "sdc", "--ledger", "the ledger"]
    started, fork = [], processes.forker(with_engine)
    with held_port() as port:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "MEGATRON_SDC_LAUNCH": "this"}
        for rank in range(ranks):
            own = {"SLURMD_NODENAME": f"node{rank}", "SLURM_PROCID": str(rank)}
            if as_srun:
                own |= {"SLURM_STEP_NUM_TASKS": str(ranks), "SLURM_LOCALID": "0"}
            else:
                own |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            started.append(fork(_rank, folder, shared | own, words, (quirks or {}).get(rank, ())))
        return jobs.finished(folder, processes.wait(started))

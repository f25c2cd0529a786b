"""Three real Megatron jobs on CPU: a clean one, one with a one-off fault, and one with a bad device."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.events import EVENTS_FILE, latest_events
from megatron_sdc.formats.io import JsonObject
from megatron_sdc.lab.cpu import engine
from megatron_sdc.lab.demo import TINY_GPT
from megatron_sdc.lab.launcher import log_folder

RANKS = 3
TIME_LIMIT_SECONDS = 600
_TRAINING = ("--train-iters", "12", "--bf16", "--use-distributed-optimizer", "--overlap-grad-reduce")
_ON_ENGINE = ("--transformer-impl", "transformer_engine", "--deterministic-mode")
_PROTECTION = ("--sdc", "--sdc-layer-audit-interval", "1")
_ONE_OFF = "rank=1,layer=0,phase=forward,step=5,mode=once,pattern=nan"
_PERMANENT = "rank=2,layer=all,phase=weight_grad,step=8,mode=permanent,pattern=bits:0x1"


@dataclass(frozen=True)
class _Job:
    exit_code: int
    log: Path
    weights: str | None
    incidents: list[JsonObject]

    def ended_as(self, *expected: tuple[int, str, list[int]]) -> bool:
        return [(i["step"], i["verdict"], i["ranks"]) for i in self.incidents] == list(expected)


def _run_torchrun(command: list[str], log: Path) -> int:
    """Returns the exit code. The demo starts its jobs as a user would, not through the lab's launcher."""
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **os.environ}
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment) as torchrun,
    ):
        try:
            return torchrun.wait(TIME_LIMIT_SECONDS)
        except subprocess.TimeoutExpired:
            raise SDCError(f"the job did not end within {TIME_LIMIT_SECONDS} seconds") from None
        finally:
            # Unlike a kill, this lets torchrun end its ranks.
            torchrun.terminate()


def _train(folder: Path, fault: str | None = None) -> _Job:
    folder.mkdir()
    if fault:
        flags = [*_PROTECTION, "--sdc-inject", fault]
        print(f"    {' '.join(flags)}\n", flush=True)
        flags += ["--sdc-dir", str(folder)]
    else:
        flags = []
        print("    no --sdc flags\n", flush=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = ["-m", "megatron_sdc", "run", "--cpu", str(Path(__file__).with_name("train_gpt.py"))]
    log = folder / "log.txt"
    exit_code = _run_torchrun(
        [*torchrun, *script, *TINY_GPT, *_TRAINING, *_ON_ENGINE * engine.is_present(), *flags], log
    )
    text = log.read_text(errors="replace")
    lines = re.findall(r"(?:\[sdc(?:-inject)?\]|final weights:|megatron_sdc: error:).*", text)
    # Rank 0 and the faulty rank both print the injector's warning.
    print(*dict.fromkeys(line for line in lines if not line.endswith("!!")), sep="\n")
    weights = re.search(r"final weights: sha256 (\w+)", text)
    incidents = latest_events(folder, ["incident"]) if (folder / EVENTS_FILE).exists() else []
    return _Job(exit_code, log, weights[1] if weights else None, incidents)


def _conclude(job: _Job, went_well: bool, conclusion: str) -> bool:
    if went_well:
        print(f"\n==> {conclusion}\n")
    else:
        print("\n==> This job did not end as it should. The end of its log:")
        print(*job.log.read_text(errors="replace").splitlines()[-60:], sep="\n")
    return went_well


def _tour(folder: Path) -> bool:
    stack = "Megatron and Transformer Engine"
    if not engine.is_present():
        stack = "Megatron"
        print(f"The demo uses Megatron's own layers. For Transformer Engine's: {engine.how_to_get()}\n")
    print(f"1/3 A small GPT trains on real {stack}, on {RANKS} CPU ranks, unprotected and with no fault.")
    clean = _train(folder / "clean")
    if not _conclude(clean, clean.exit_code == 0 and bool(clean.weights), "These are the right weights."):
        return False

    print("2/3 The same run, protected. At step 5 a matmul on rank 1 returns a NaN, once.")
    one_off = _train(folder / "one-off", _ONE_OFF)
    repaired = one_off.ended_as((5, "transient", [1])) and one_off.weights == clean.weights
    if not _conclude(one_off, repaired, "Repaired: the final weights equal the clean run's, bit for bit."):
        return False

    print("3/3 From step 8, rank 2 gets the lowest bit of one number wrong in each layer's weight gradient.")
    permanent = _train(folder / "permanent", _PERMANENT)
    named = permanent.exit_code != 0 and permanent.ended_as((8, "hardware", [2]))
    return _conclude(permanent, named, "Named: rank 2, on its first bad step, which was not applied.")


def run_demo(keep_in: Path | None) -> int:
    """Runs the three jobs. Returns 0 if each has ended as it should, or else 1."""
    with log_folder("sdc-demo-", keep_in) as folder:
        went_well = _tour(folder)
    print(f"Logs and records are in {folder}" if keep_in else "Add --dir DIR to keep the logs and records.")
    return 0 if went_well else 1

"""Takes the place of Python, torchrun and Megatron in a launch script's job.

The first task of each launch adds a line to launches.jsonl, and acts on that launch's entry in plan.json.
"""

import json
import os
import signal
import sys
import time
import zipfile
from pathlib import Path

from megatron_sdc.formats.checkpoints.catalog import Catalog, path_of
from megatron_sdc.formats.checkpoints.marks import DAMAGED, Mark
from megatron_sdc.formats.device_ledger import QUARANTINE, Entry, add_entry
from megatron_sdc.formats.events import EventFiles
from megatron_sdc.formats.io import write_record
from megatron_sdc.ops.slurm import host_names


def save(folder, step):
    path_of(folder, step).mkdir(parents=True, exist_ok=True)
    zipfile.ZipFile(path_of(folder, step) / "train_state.pt", "w").close()
    Catalog(folder).point_to(step)


def write_verdict(folder, **fields):
    folder.mkdir(parents=True, exist_ok=True)
    usual = {"run": "r", "check": "layer_audit", "step": 5, "ranks": [], "nodes": [], "devices": []}
    write_record(
        folder / "verdict.json", 1, usual | {"launch": os.environ.get("MEGATRON_SDC_LAUNCH")} | fields
    )


def quarantine(ledger, node):
    fields = {"training": "another", "step": 1, "last_pass": 0, "reason": "outvoted"}
    add_entry(ledger, Entry(kind=QUARANTINE, device=f"GPU-{node}", node=node, **fields))


def await_signal(name):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    Path(f"ready-{name}").touch()
    signal.sigwait([signal.SIGTERM])
    # A save takes a while, in which nothing may kill it.
    time.sleep(3)
    Path(f"signalled-{name}").touch()


def record(folder, kind, **fields):
    files = EventFiles(folder)
    files.append(files.record(kind, 5, fields))


def await_request(folder, *, then):
    """Trains until it is asked to exit. `then` is `exit` or `hang`."""
    record(folder, "start", saves_on_request=True)
    Path("ready-0").touch()
    while not (folder / "save_and_exit").exists():
        time.sleep(0.1)
    (folder / "save_and_exit").unlink()
    if then == "hang":
        signal.pause()
    record(folder, "summary", interrupted=True)


def act(
    *,
    saves=None,
    marks=None,
    verdict=None,
    text=None,
    touches=None,
    awaits_signal=False,
    asked=None,
    own_loop=False,
    code=None,
):
    checkpoints = Path(os.environ["CHECKPOINT_DIR"])
    if asked:
        await_request(checkpoints / "sdc", then=asked)
    if own_loop:
        record(checkpoints / "sdc", "start", saves_on_request=False)
    if saves:
        save(checkpoints, saves)
    if marks:
        Catalog(checkpoints).mark({marks: Mark(DAMAGED, "a file is missing")})
    if verdict:
        write_verdict(checkpoints / "sdc", **verdict)
        record(checkpoints / "sdc", "incident", **verdict, action="stop")
    if text is not None:
        (checkpoints / "sdc" / "verdict.json").write_text(text)
    if touches:
        Path(touches).touch()
    if awaits_signal:
        await_signal("0")
    # Like torchrun, it hides the ranks' 86.
    return int(bool(verdict or text)) if code is None else code


def main():
    if "RANK" in os.environ:
        return await_signal(os.environ["RANK"])
    launch, rank = os.environ["MEGATRON_SDC_LAUNCH"], os.environ.get("PET_NODE_RANK")
    Path(f"rank-{launch}-{rank}").write_text(os.environ["SLURMD_NODENAME"])
    if os.environ["SLURM_PROCID"] != "0":
        return 0
    log, nodes = Path("launches.jsonl"), host_names(os.environ["SLURM_STEP_NODELIST"])
    with log.open("a") as file:
        print(json.dumps({"nodes": nodes, "arguments": sys.argv[1:], "env": dict(os.environ)}), file=file)
    plan = json.loads(Path("plan.json").read_text())
    return act(**plan[len(log.read_text().splitlines()) - 1])


if __name__ == "__main__":
    sys.exit(main())

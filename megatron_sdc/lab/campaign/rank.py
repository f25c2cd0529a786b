"""One rank's process. It lives for all the runs of a precision."""

import gc
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.campaign.study import Study, Task


@dataclass(frozen=True, kw_only=True)
class Orders:
    study: Study
    series: Sequence[Sequence[Task]]
    folder: Path
    scratch: Path
    port: int


def heading_of(run_id: str) -> str:
    """The line in each rank's log with which a run begins."""
    return f"run {run_id} begins"


def serve(orders: Orders, rank: int, log: Path, messages: Connection) -> None:
    """Rank 0 reports the progress. Any rank reports a mistake in the set-up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_campaign, daemon=True).start()
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(file, 1)
    os.dup2(file, 2)
    print(f"rank {rank} is process {os.getpid()}", flush=True)
    os.chdir(orders.scratch)
    code = 1
    try:
        _train(orders, rank, messages)
        code = 0
    except SDCError as error:
        messages.send(("error", str(error)))
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else 1
    except BaseException:
        traceback.print_exc()
    # An orderly end would wait for ranks that may be stuck in a collective.
    print(end="", flush=True)
    os._exit(code)


def _end_with_the_campaign() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _train(orders: Orders, rank: int, messages: Connection) -> None:
    study, precision = orders.study, orders.series[0][0].precision
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(orders.port), WORLD_SIZE=str(study.ranks))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), CUDA_DEVICE_MAX_CONNECTIONS="1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    import torch

    from megatron_sdc.lab.cpu import mode as cpu_mode
    from megatron_sdc.mcore import compat

    if study.device == "cpu":
        cpu_mode.enable()
    else:
        os.environ["LOCAL_RANK"] = str(rank % max(torch.cuda.device_count(), 1))
    compat.require_run_config("campaign")
    from megatron_sdc.lab.campaign import launch
    from megatron_sdc.lab.campaign.runs import Trials
    from megatron_sdc.lab.campaign.text import Text
    from megatron_sdc.lab.campaign.trainer import CampaignTrainer

    def tell(kind: str, value: Any) -> None:
        if kind == "begin":
            print(heading_of(value), flush=True)
        if rank == 0:
            messages.send((kind, value))

    def work(context: Any) -> None:
        trainer = CampaignTrainer(context, study.model, text)
        gc.freeze()
        Trials(study, trainer, orders.folder, orders.scratch, tell).run(orders.series)
        # No rank may close its links while another still needs them.
        trainer.world.gather(None)

    text = Text(study.data, study.model.sequence, study.model.vocabulary)
    flags = launch.megatron_flags(study.model, precision, study.ranks, study.steps + study.follow)
    if study.device == "cuda":
        flags += launch.gpu_flags(precision, study.ranks)
    launch.with_megatron(flags, work)

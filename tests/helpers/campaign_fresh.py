"""Makes one faulty run of a study on fresh ranks, straight through: no twin, no clean run, no going back."""

import json
import tempfile
from pathlib import Path
from unittest import mock

from helpers import processes
from megatron_sdc.lab.campaign import rank
from megatron_sdc.lab.campaign.study import read_study_file
from megatron_sdc.lab.ports import held_port


def straight_through(trials, series):
    from megatron_sdc.lab.campaign.runs import _Track

    task, trials._track = series[0][0], _Track()
    trials._trainer.begin(task.seed)
    with (
        trials._protected(task.protection) as protected,
        trials._trainer.injecting(task.fault.spec) as injector,
    ):
        trials._advance(protected, trials._study.steps, injector)
        steps, held_out_loss = trials._gathered()
        alarms = [(alarm.step, alarm.check, alarm.ranks) for alarm in protected.alarms()]
    if trials._world.rank == 0:
        found = {"steps": steps, "held_out_loss": held_out_loss, "alarms": alarms}
        (trials._folder / f"{task.id}.json").write_text(json.dumps(found))


def serve(orders, number):
    from megatron_sdc.lab.cpu import mode as cpu_mode

    cpu_mode.enable()
    with mock.patch("megatron_sdc.lab.campaign.runs.Trials.run", straight_through):
        rank.serve(orders, number, orders.folder / f"log-{number}.txt", mock.Mock())


def run_fresh(study_file, run_id, folder):
    study = read_study_file(study_file)
    task = next(task for tasks in study.series() for task in tasks if task.id == run_id)
    scratch = Path(tempfile.mkdtemp(dir=folder))
    with held_port() as port:
        orders = rank.Orders(study=study, series=[[task]], folder=folder, scratch=scratch, port=port)
        codes = processes.wait([processes.fork(serve, orders, number) for number in range(study.ranks)])
    assert codes == [0] * study.ranks, (folder / "log-0.txt").read_text()
    return json.loads((folder / f"{run_id}.json").read_text())

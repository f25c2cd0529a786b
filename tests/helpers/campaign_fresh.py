"""Makes one faulty run of a study on fresh ranks, straight through: no twin, no clean run, no going back."""

import json
import tempfile
from pathlib import Path
from unittest import mock

from helpers import processes
from megatron_sdc.lab import launcher
from megatron_sdc.lab.campaign import workers
from megatron_sdc.lab.campaign.study import read_study_file


def straight_through(runner, series):
    task = series[0][0]
    runner._trainer.begin(task.seed)
    with (
        runner._protected(task.protection) as protected,
        runner._trainer.injecting(task.fault.spec) as injector,
    ):
        runner._advance(protected, runner._study.steps, injector)
        steps, held_out_loss = runner._gathered()
        alarms = [(alarm.step, alarm.check, alarm.ranks) for alarm in protected.alarms()]
    if runner._world.rank == 0:
        found = {"steps": steps, "held_out_loss": held_out_loss, "alarms": alarms}
        (runner._folder / f"{task.id}.json").write_text(json.dumps(found))


def serve(assignment, rank):
    from megatron_sdc.lab.cpu import mode as cpu_mode

    cpu_mode.enable()
    with mock.patch("megatron_sdc.lab.campaign.runs.SeriesRunner.run", straight_through):
        workers.serve(assignment, rank, mock.Mock())


def run_fresh(study_file, run_id, folder):
    study = read_study_file(study_file)
    task = next(task for tasks in study.series() for task in tasks if task.id == run_id)
    scratch = Path(tempfile.mkdtemp(dir=folder))
    assignment = workers.Assignment(study=study, series=[[task]], folder=folder, scratch=scratch)
    with launcher.running(processes.forker(task.precision == "fp8")) as job:
        for rank in range(study.ranks):
            environment = launcher.rank_environment(rank, study.ranks, job.port)
            job.start(environment, folder / f"log-{rank}.txt", serve, assignment, rank)
        codes = processes.wait(job.processes)
    assert codes == [0] * study.ranks, (folder / "log-0.txt").read_text()
    return json.loads((folder / f"{run_id}.json").read_text())

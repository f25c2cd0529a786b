"""`megatron-sdc campaign`: lists a study, runs one part of it, or submits its parts to Slurm."""

import argparse
import contextlib
import fcntl
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from megatron_sdc.errors import SDCError
from megatron_sdc.lab.campaign import results
from megatron_sdc.lab.campaign.study import Study, Task, read_study_file
from megatron_sdc.lab.campaign.workers import LOGS_FOLDER, missing, run_series
from megatron_sdc.ops.slurm import slurm

_EXIT_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, metavar="STUDY.toml")
    parser.add_argument("--dir", type=Path, help="for the results. Default: campaigns/STUDY")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--list", action="store_true", help="check the study, print its faults, and run nothing")
    how.add_argument("--part", default="1/1", metavar="I/N", help="run only the Ith of N parts")
    how.add_argument("--slurm-array", type=int, metavar="N", help="submit a job array of N parts")
    parser.add_argument(
        "--sbatch", action="append", default=[], metavar="OPTION", help="for the array: --sbatch=--gpus=3"
    )


def main(options: argparse.Namespace) -> int:
    study = read_study_file(options.study)
    folder = (options.dir or Path("campaigns") / options.study.stem).absolute()
    if options.sbatch and options.slurm_array is None:
        raise SDCError("--sbatch goes with --slurm-array")
    if options.list:
        for case in study.cases:
            print(case.fault.id, case.precision, f"seed {case.seed}", case.fault.spec)
        print(f"{len(study.cases):,} faults, {len(study.protections)} protections, {study.size:,} runs")
        return 0
    try:
        if options.slurm_array is not None:
            return _submit(study, options, folder)
        return _run(study, folder, options.part)
    except OSError as error:
        raise SDCError(f"--dir: cannot use {str(error.filename or folder)!r}: {error.strerror}") from error
    except KeyboardInterrupt:
        print(
            "Interrupted. Finished runs are kept, and the same command goes on from there.", file=sys.stderr
        )
        return _EXIT_INTERRUPTED


def _run(study: Study, folder: Path, part: str) -> int:
    given = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", part)
    if not given or not 1 <= int(given[1]) <= int(given[2]):
        raise SDCError(f"--part must be I/N with I from 1 to N, not {part!r}")
    try:
        from tqdm import tqdm
    except ImportError:
        raise SDCError('campaign needs tqdm: pip install ".[campaign]"') from None
    number = int(given[1])
    series = _part_of(study, number, int(given[2]))
    _claim(study, folder)
    tasks = [task for tasks in series for task in tasks]
    tasks += [twin for precision in {task.precision for task in tasks} for twin in study.twins(precision)]
    done = len(tasks) - len(missing(tasks, folder))
    # In a log file, a line every half minute is enough.
    pace = 0.1 if sys.stderr.isatty() else 30
    with (
        _locked(folder, number),
        tqdm(total=len(tasks), initial=done, unit="run", mininterval=pace, miniters=1, smoothing=0) as bar,
    ):

        def on_run(run: results.Run) -> None:
            bar.update()
            if run.role == "clean" and run.corrupted_steps_kept:
                bar.write(f"{run.id} has no fault, and yet differs from its twin.", sys.stderr)

        run_series(study, series, folder, number, on_run)
    print(f"{len(tasks):,} runs are done. Next: megatron-sdc report {shlex.quote(str(folder))}")
    return 0


def _part_of(study: Study, number: int, parts: int) -> list[list[Task]]:
    series = study.series()
    if parts > len(series):
        raise SDCError(
            f"this study has at most {len(series)} parts: one for each precision, seed and protection"
        )
    return series[(number - 1) * len(series) // parts : number * len(series) // parts]


def _claim(study: Study, folder: Path) -> None:
    """Makes the folder this study's. Raises `SDCError` if it holds the results of another."""
    record = study.record()
    if not results.is_campaign(folder):
        if any((folder / results.RUNS_FOLDER).glob("*")):
            raise SDCError(f"{str(folder)!r} has runs but no {results.STUDY_FILE}; give another --dir")
        results.write_study(folder, record)
    elif (earlier := results.read_study(folder)).digest != record.digest:
        keys = earlier.settings | record.settings
        changed = [key for key in keys if earlier.settings.get(key) != record.settings.get(key)]
        what = ", ".join(changed) or "the files that it reads"
        raise SDCError(f"{str(folder)!r} holds a study that differs in {what}; give another --dir")
    for name in (results.RUNS_FOLDER, LOGS_FOLDER):
        (folder / name).mkdir(exist_ok=True)


@contextlib.contextmanager
def _locked(folder: Path, part: int) -> Iterator[None]:
    """Holds this part's lock, so that it does not run twice at once."""
    with (folder / LOGS_FOLDER / f"part{part}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SDCError(f"this campaign is already running in {str(folder)!r}") from None
        except OSError:
            # Some shared file systems have no locks.
            pass
        yield


def _submit(study: Study, options: argparse.Namespace, folder: Path) -> int:
    parts = options.slurm_array
    if parts < 1:
        raise SDCError(f"--slurm-array must be at least 1, not {parts}")
    _part_of(study, 1, parts)
    _claim(study, folder)
    arguments = [str(options.study.absolute()), f"--dir={folder}"]
    command = shlex.join([sys.executable, "-m", "megatron_sdc", "campaign", *arguments])
    job = slurm(
        "sbatch",
        "--parsable",
        f"--array=1-{parts}",
        "--nodes=1",
        "--job-name=sdc-campaign",
        # Slurm would expand a % in the folder's name, if that were part of the output's pattern.
        f"--chdir={folder}",
        f"--output={LOGS_FOLDER}/slurm-%A_%a.txt",
        *options.sbatch,
        f'--wrap=exec {command} --part "$SLURM_ARRAY_TASK_ID/{parts}"',
    )
    print(f"Submitted job array {job.strip().partition(';')[0]}, of {parts} parts.")
    return 0

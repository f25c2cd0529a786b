"""Makes each operator of a step wrong in turn, for good, on one rank. `scripts/sweep` runs it.

Every audit runs on every step, so a miss is no matter of sampling.
"""

import argparse
import contextlib
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from helpers.jobs import ENGINE, EVERYTHING, LOCAL
from helpers.layouts import EXPERT_BIAS, EXPERTS, PP2, SEQUENCE
from helpers.pool import Pools

_SMALL = "--bf16 --use-distributed-optimizer --num-layers 1"
_ON_ENGINE = f"{_SMALL} {ENGINE} --deterministic-mode --attention-backend unfused"
# Flags, ranks and the faulty rank.
JOBS = {
    "local": (f"{_SMALL} {LOCAL} --no-gradient-accumulation-fusion", 3, 1),
    "engine": (_ON_ENGINE, 3, 1),
    "tensor": (f"{_ON_ENGINE} {SEQUENCE} --global-batch-size 8", 4, 1),
    "pipeline": (f"{_ON_ENGINE} {PP2} --num-layers 2 --global-batch-size 8", 4, 3),
    "expert": (f"{_ON_ENGINE} {EXPERTS} {EXPERT_BIAS} --global-batch-size 8", 4, 1),
}
GOOD = ("named", "stopped", "repaired", "harmless", "crashed", "never struck")
# The last step has a peer redo a slice of the update.
_FIRST_STEP, _STEPS = 2, 10
# The second is for a result that is all zeros.
_PATTERNS = ("scale:-8", "stuck:exponent:-1:1")


class Sweep:
    def __init__(self, pools, folder, name):
        self._pools, self._folder, self._runs = pools, folder, 0
        self._flags, self._ranks, self._rank = JOBS[name]
        self._clean = self._train("none", _PATTERNS[0])
        self._clean.assert_exit(0)
        assert self._clean.incidents == []
        self.operators = re.findall(r"this has run: operator=(\S+)", self._clean.log)

    def sample(self, count, seed):
        return random.Random(seed).sample(sorted(self.operators), min(count, len(self.operators)))

    def outcome(self, operator):
        """Returns what has become of the job, and the job."""
        for pattern in _PATTERNS:
            try:
                job = self._train(operator, pattern)
            except AssertionError as error:
                # A wrong index or size ends the job in Megatron, which is no silent fault.
                return "crashed" if "Traceback" in str(error) else "HUNG", None
            if job.first_strikes:
                return self._judge(job), job
        return "never struck", job

    def _judge(self, job):
        blamed = {rank for _, verdict, ranks, _ in job.outcomes if verdict == "hardware" for rank in ranks}
        if blamed - {self._rank}:
            return "HEALTHY RANK BLAMED"
        if set(job.exit_codes) == {86}:
            is_data = job.outcomes[-1][1] == "reproducible"
            return "named" if blamed else "DATA BLAMED" if is_data else "stopped"
        if any(job.exit_codes):
            return "crashed"
        if self._state(job) != self._state(self._clean):
            return "BAD STEPS KEPT"
        return "repaired" if job.incidents else "harmless"

    def _train(self, operator, pattern):
        self._runs += 1
        fault = f"rank={self._rank},step={_FIRST_STEP},mode=permanent,phase=operator,operator={operator}"
        return self._pools.train(
            self._folder / str(self._runs),
            f"{self._flags} {EVERYTHING}",
            ranks=self._ranks,
            steps=_STEPS,
            faults=[f"{fault},index=largest,pattern={pattern}"],
        )

    @staticmethod
    def _state(job):
        return [(rank["weights"], rank["optimizer"]) for rank in job.history[_STEPS]]


def main():
    parser = argparse.ArgumentParser(prog="scripts/sweep", description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--only", default="", metavar="REGEX", help="only the operators that match this")
    options = parser.parse_args()
    counts = Counter()
    with contextlib.closing(Pools()) as pools:
        sweep = Sweep(pools, Path(tempfile.mkdtemp(prefix="sweep-")), options.job)
        for operator in filter(re.compile(options.only).search, sweep.operators):
            outcome, job = sweep.outcome(operator)
            counts[outcome] += 1
            details = f"{job.outcomes[-1:]} {job.folder}" if job else ""
            print(f"{outcome:20} {operator:60} {details}", flush=True)
    print(*(f"{outcome}: {count} of {counts.total()}" for outcome, count in counts.items()), sep="\n")
    return int(not counts or any(outcome not in GOOD for outcome in counts))


if __name__ == "__main__":
    sys.exit(main())

"""A job's script: a plain and a protected arm take turns on the same batches, and their calls are noted."""

import hashlib
import json
import os
import sys
from pathlib import Path

from megatron.core.rerun_state_machine import RerunDataIterator

from megatron_sdc.lab.bench import arms, suites, trainer

STEPS = 3

specs = [suites.ArmSpec("sdc", suites.PROTECTED), suites.BASELINES[0]]
made = [arms.make(spec, own, Path.cwd()) for spec, own in zip(specs, trainer.set_up(2), strict=True)]
batches = [next(made[0].trainer._batches) for _ in range(2 * STEPS)]
called = {arm.name: set() for arm in made}
for arm in made:
    arm.trainer._batches = RerunDataIterator(iter([dict(batch) for batch in batches]))
    arm.attach()
for _ in range(STEPS):
    for arm in made:
        with arm.turn():
            number = arm.steps.following()
            sys.setprofile(lambda frame, *_, files=called[arm.name]: files.add(frame.f_code.co_filename))
            arm.step(number)
            sys.setprofile(None)

found = {}
for arm in made:
    weights = b"".join(weight.detach().float().numpy().tobytes() for weight in arm.trainer.weights())
    found[arm.name] = {
        "files": sorted(
            {name.rpartition("/megatron_sdc/")[2] for name in called[arm.name] if "/megatron_sdc/" in name}
        ),
        "weights": hashlib.sha256(weights).hexdigest(),
        "problems": arm.finish()[1],
    }
# A check that misses a step must spoil the metrics.
made[0].steps.following()
found["after a missed step"] = made[0].finish()[1]
Path(f"found-{os.environ['RANK']}.json").write_text(json.dumps(found))

"""The demo's GPT, with the MISHAPS of a real run. Each is `STEP:WHAT`, and happens to rank 0 once."""

import os
import signal
import time
from pathlib import Path

from megatron.training import training

from megatron_sdc.lab.cpu import mode as cpu_mode
from megatron_sdc.lab.demo import train_gpt
from megatron_sdc.mcore.compat.state import steps_done


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(3600)


def wait():
    """Holds the step until the job has been asked to exit."""
    while not training.train_step.__self__.hooks.monitoring._requests.exit:
        time.sleep(0.1)


def slow_attribution():
    runner = training.train_step.__self__.hooks.manager.runner
    begin = runner.before_attribution

    def slowly():
        runner.before_attribution = begin
        begin()
        time.sleep(25)

    runner.before_attribution = slowly


class Mishaps:
    def on_train_step_start(self, context):
        for mishap in os.environ["MISHAPS"].split():
            step, what = mishap.split(":")
            if (os.environ["RANK"], int(step)) == ("0", steps_done() + 1) and not Path(mishap).exists():
                Path(mishap).touch()
                globals()[what]()


# The worker for asynchronous saves is spawned, so it imports this file and has no CPU mode yet.
if __name__ == "__mp_main__":
    cpu_mode.enable()

if __name__ == "__main__":
    train_gpt.main([train_gpt.WeightDigest(), Mishaps()])

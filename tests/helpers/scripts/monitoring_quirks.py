"""What clusters and the people on call do to a running job."""

import json
import os
import time
import types
from dataclasses import replace

import torch.distributed as dist
from megatron.training import global_vars, training
from update_quirks import after_step

from megatron_sdc import cli
from megatron_sdc.mcore import hooks


def gpus_have_uuids():
    identify = hooks.identify
    hooks.identify = lambda device: replace(identify(device), device=f"GPU-{os.environ['RANK']}")


def wandb_prints(context):
    """In place of the wandb module, which Megatron keeps on the last rank."""
    if dist.get_rank() == dist.get_world_size() - 1:
        global_vars._GLOBAL_WANDB_WRITER = types.SimpleNamespace(
            log=lambda row, step: print("wandb", json.dumps([step, row], default=float)), finish=lambda: None
        )


def paused_for_steps_3_and_4(context):
    """The ranks hear of a pause at the end of the next step."""

    def switch(done):
        if dist.get_rank() == 0 and done in (1, 4):
            cli.main(["pause", "sdc", *["--end"] * (done == 4)])
            while training.train_step.__self__.hooks.monitoring._requests.pause != (done == 1):
                time.sleep(0.05)

    after_step(context, switch)

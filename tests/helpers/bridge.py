"""Downloads Megatron-Bridge without its GPU libraries, and launches jobs on it."""

import functools
import json
import os

from helpers import SCRIPTS, jobs, outside, processes
from megatron_sdc.mcore.compat import TESTED_BRIDGES

SITE = "BRIDGE_SITE"
"""The variable that names a folder with another release."""
EVERYTHING = {"layer_audit_interval": 1, "microbatch_audit_interval": 1, "weight_check_interval": 1}


def site():
    """Returns a folder with the newest tested release and what it needs."""
    needs = "transformers>=5.21.1,<5.24", "omegaconf", "rich"
    return os.environ.get(SITE) or outside.installed(
        f"megatron-bridge=={TESTED_BRIDGES[-1]}", with_dependencies=needs
    )


def launch(site, folder, ranks=3, **asked):
    """Runs bridge_train.py, which gets `asked`."""
    is_too_early = asked.get("quirk") == "made before the import"
    preload = "helpers.preload" if is_too_early else "helpers.preload_bridge"
    start = functools.partial(processes.fork, preload=preload, site=site)
    options = {"script": SCRIPTS / "bridge_train.py", "ranks": ranks, "only_flags": True, "start": start}
    return jobs.launch(folder, [json.dumps(asked)], with_plugin=False, **options)

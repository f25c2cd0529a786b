"""The tests' training script, under the strict stand-in for CUDA."""

import os
import runpy

from helpers import SCRIPTS, strict

if __name__ == "__main__":
    strict.install(hook_stream=bool(os.environ["STRICT_HOOK_STREAM"]))
    for name in os.environ["STRICT_BUGS"].split():
        import planted_bugs

        getattr(planted_bugs, name)()
    runpy.run_path(str(SCRIPTS / "train.py"), run_name="__main__")

"""Runs the launch scripts with no cluster, to see the commands that they put together."""

import os

from helpers.processes import run_command
from helpers.slurm_jobs import LAUNCH_SCRIPTS, write_program


class Shell:
    """Runs a script with a Python that only notes its arguments."""

    def __init__(self, folder):
        self.folder = folder
        note = '[[ $4 == --version ]] || printf "%s\\0" "$@" "END" >>calls'
        python = write_program(folder / "python", note, '[[ " $* " != *" $FAILING "* ]]')
        self.settings = {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHON": str(python)}
        self.settings |= {"CHECKPOINT_DIR": "saved steps", "FAILING": "nothing"}

    def run(self, script, *arguments, **settings):
        (self.folder / "calls").write_text("")
        command = [LAUNCH_SCRIPTS / script, *arguments]
        return run_command(command, cwd=self.folder, env=self.settings | settings)

    @property
    def calls(self):
        return [call.split("\0")[:-1] for call in (self.folder / "calls").read_text().split("END\0")[:-1]]

    def last_call(self, *words, **settings):
        assert self.run(*words, **settings) == (0, "")
        return self.calls[-1]

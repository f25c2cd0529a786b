"""Runs Slurm's commands, with no shell."""

import re
import subprocess
import time

from megatron_sdc.errors import SDCError

_SECONDS_TO_ANSWER = 120
_SECONDS_BETWEEN_TRIES = (1, 2, 4, 8, 15, 30, 60, 60, 60)
_PASSING_TROUBLE = re.compile(
    r"did not answer|timed out|unable to contact|zero bytes|connection re|standby mode|temporarily|try again",
    re.IGNORECASE,
)
# Slurm reads commas, brackets and slashes in a name as a list, a range or a file, and ALL as every node.
_NODE_NAME = re.compile(r"(?!all$)[a-z0-9][a-z0-9_.-]{0,252}", re.IGNORECASE | re.ASCII)


def one_node(name: str) -> str:
    """Returns the name if Slurm would take it for exactly one node, and raises SDCError otherwise."""
    if not _NODE_NAME.fullmatch(name):
        raise SDCError(f"{name!r} is not the name of one Slurm node")
    return name


def slurm(*command: str) -> str:
    """Runs a command and returns its output. A failure raises SDCError with its last two lines."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_TO_ANSWER,
        )
    except OSError as error:
        raise SDCError(f"cannot run {command[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise SDCError(f"{command[0]} did not answer in {_SECONDS_TO_ANSWER} seconds") from error
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip()).splitlines()[-2:]
        raise SDCError(f"{command[0]} failed: {'; '.join(said) or f'exit code {done.returncode}'}")
    return done.stdout


def slurm_with_retries(*command: str) -> str:
    """Runs a command as `slurm` does, and again for some minutes while the controller is slow or away."""
    for seconds in _SECONDS_BETWEEN_TRIES:
        try:
            return slurm(*command)
        except SDCError as error:
            if not _PASSING_TROUBLE.search(str(error)):
                raise
        time.sleep(seconds)
    return slurm(*command)


def host_names(node_list: str) -> list[str]:
    """Spells out a list such as `gpu[1-3],big7`."""
    return slurm_with_retries("scontrol", "show", "hostnames", node_list).split()

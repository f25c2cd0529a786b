"""The srun step that runs a launcher once on each of a launch's nodes."""

import contextlib
import os
import subprocess
import uuid
from collections.abc import Sequence

from megatron_sdc.errors import SDCError
from megatron_sdc.formats.events import LAUNCH_VARIABLE
from megatron_sdc.ops.slurm import one_node
from megatron_sdc.ops.supervisor.allocation import Allocation, host_of, read_allocation, terminate_step

# When one node's torchrun has ended, rank 0 on another may still be writing the verdict.
_SECONDS_FOR_THE_OTHER_NODES = 60
# One node may still be unpacking the container when another is ready.
_SECONDS_FOR_THE_RENDEZVOUS = 1800
# Its first argument lists the rank of each of Slurm's tasks.
_WITH_NODE_RANK = (
    'PET_NODE_RANK=$(echo "$1," | cut -d, -f$((SLURM_PROCID + 1))); export PET_NODE_RANK; shift; exec "$@"'
)


class SrunStep:
    """`nodes` are in the order of their ranks. Any beyond `node_count` are hot spares, for ft_launcher."""

    def __init__(
        self, allocation: Allocation, nodes: list[str], node_count: int, *, is_elastic: bool
    ) -> None:
        self._allocation = allocation
        self._nodes = nodes
        self._node_count = node_count
        self._is_elastic = is_elastic
        self.id = uuid.uuid4().hex
        self._name = f"sdc-{self.id[:8]}"

    def command(self, srun_options: Sequence[str], launcher: Sequence[str]) -> list[str]:
        count = len(self._nodes)
        words = ["srun", f"--job-name={self._name}", f"--nodes={count}", f"--ntasks={count}"]
        # ft_launcher ends on an excluded node, and goes on on the others.
        wait = 0 if self._is_elastic else _SECONDS_FOR_THE_OTHER_NODES
        words += ["--ntasks-per-node=1", "--export=ALL", "--kill-on-bad-exit=0", f"--wait={wait}"]
        # Slurm numbers the tasks in the order of the job's nodes.
        in_order = [node for node in self._allocation.nodes if node in self._nodes]
        # Without a list, HyperPod is free to repeat the step on a replacement.
        if count < len(self._allocation.nodes):
            words.append(f"--nodelist={','.join(map(one_node, in_order))}")
        words += srun_options
        if not self._is_elastic:
            ranks = {node: rank for rank, node in enumerate(self._nodes)}
            words += ["sh", "-c", _WITH_NODE_RANK, "sh", ",".join(str(ranks[node]) for node in in_order)]
        return [*words, *launcher]

    def environment(self) -> dict[str, str]:
        """Returns this process's environment, with the options that torchrun and ft_launcher read from it."""
        # torchrun's c10d rendezvous would rank the nodes by name, so that a spare would shift them all.
        backend, timeouts = ("c10d", "join_timeout={0},read_timeout={0}")
        if not self._is_elastic:
            backend, timeouts = "static", "timeout={0}"
        count = self._node_count
        return {
            "PET_RDZV_CONF": timeouts.format(_SECONDS_FOR_THE_RENDEZVOUS),
            **os.environ,
            LAUNCH_VARIABLE: self.id,
            "PET_NNODES": f"{count}:{len(self._nodes)}" if self._is_elastic else str(count),
            "PET_RDZV_BACKEND": backend,
            "PET_RDZV_ENDPOINT": f"{host_of(self._nodes[0])}:{os.environ.get('MASTER_PORT') or 29500}",
            "PET_RDZV_ID": self.id,
        }

    def terminate(self, srun: subprocess.Popen[bytes]) -> None:
        """Sends SIGTERM, which torchrun passes on and Megatron can answer with a checkpoint."""
        job = self._allocation.job
        # If Slurm is ending the job, it has sent the signal itself.
        with contextlib.suppress(SDCError):
            if not terminate_step(job, self._name) and read_allocation(job).is_running:
                # This is safe only before the step has begun, since srun would kill its tasks outright.
                srun.terminate()

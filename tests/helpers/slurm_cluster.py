"""A real Slurm cluster of four nodes on this machine, from Debian's packages.

It has its own folder and its own network, host-name and process namespaces. So it meets no other cluster,
and when its first process ends, so do all its daemons and jobs.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from helpers.outside import give_up

NODES = ("n1", "n2", "n3", "n4")
TIME_LIMIT = 1200
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_UNSHARE = ("unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")

# A requeued job waits for `cred_expire`, which is two minutes by default.
_CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=15
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
MinJobAge=3600
ReturnToService=2
NodeName=n[1-4] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[7001-7004] CPUs=2 RealMemory=1000 Gres=gpu:8
GresTypes=gpu
PartitionName=main Nodes=ALL Default=YES
PartitionName=other Nodes=ALL
"""

# Name look-ups fail without an address besides the loopback's. It ends when its input is closed.
_FIRST_PROCESS = """\
set -e
echo localhost >/proc/sys/kernel/hostname
ip link set lo up
ip link add near type veth peer name far
ip address add 192.0.2.1/24 dev near
ip link set near up
ip link set far up
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \\
  --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld
for node; do slurmd -N "$node"; done
touch started
read -r
"""


def wait_until(condition, describe):
    deadline = time.monotonic() + TIME_LIMIT
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.5)


class Cluster:
    def __init__(self, folder, namespaces_of):
        self.folder = folder
        self.environment = _environment(folder)
        self.prefix = ["nsenter", f"--target={namespaces_of}", "--net", "--uts"]
        """Put it before a command that is to reach the cluster."""

    def run(self, *command, env=None, check=True, **options):
        """As root, who is this cluster's administrator. `env` is added to the environment."""
        options |= {"capture_output": True, "text": True, "timeout": TIME_LIMIT}
        done = subprocess.run(
            [*self.prefix, *map(str, command)], env=self.environment | (env or {}), **options
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def submit(self, *arguments, user=None, **options):
        become = ["setpriv", f"--reuid={user}", "--regid=nogroup", "--clear-groups"] if user else []
        return self.run(*become, "sbatch", "--parsable", *arguments, **options).stdout.strip()

    def show(self, kind, name):
        """The fields of a `job` or a `node`, each up to its first space."""
        return dict(re.findall(r"(?<!\S)(\w+)=(\S*)", self.run("scontrol", "show", kind, name).stdout))

    def wait(self, job):
        """Returns the job's fields once it has ended."""
        wait_until(lambda: self.show("job", job)["JobState"] in _ENDED, lambda: self.show("job", job))
        return self.show("job", job)

    def reset(self):
        """No jobs, and all nodes in service."""
        if jobs := self.run("squeue", "--noheader", "--format=%i").stdout.split():
            self.run("scancel", *jobs, check=False)
        for node in NODES:
            self.run("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)
        states = lambda: self.run("sinfo", "--noheader", "--format=%t", check=False).stdout  # noqa: E731
        wait_until(lambda: set(states().split()) == {"idle"}, states)


def _environment(folder):
    # The tests may themselves run in a job of another cluster.
    foreign = ("SLURM", "SBATCH_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
    own = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return own | {"PATH": _PATH, "SLURM_CONF": str(folder / "slurm.conf")}


def _obstacle():
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"needs {missing[0]}: apt-get install slurmctld slurmd slurm-client munge iproute2"
    if os.geteuid():
        return "needs root, to start Slurm"
    probe = [*_UNSHARE, "ip", "link", "add", "near", "type", "veth", "peer", "name", "far"]
    tried = subprocess.run(probe, capture_output=True, text=True, env={"PATH": _PATH})
    return f"needs namespaces of its own for Slurm: {tried.stderr.strip()}" if tried.returncode else ""


@contextlib.contextmanager
def running_cluster():
    """Skips the test if Slurm cannot run here. With CI set, that is a failure."""
    if obstacle := _obstacle():
        give_up(obstacle)
    # A socket's path must be short, and all users must reach it.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
        # Slurm counts a GPU for each file.
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
        for number in range(8):
            (folder / f"gpu{number}").touch()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        log = folder / "start.log"
        command = [*_UNSHARE, "bash", "-c", _FIRST_PROCESS, "cluster", *NODES]
        with (
            log.open("wb") as output,
            subprocess.Popen(
                command,
                cwd=folder,
                env=_environment(folder),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            ) as first,
        ):
            wait_until(lambda: (folder / "started").exists() or first.poll() is not None, log.read_text)
            assert first.poll() is None, log.read_text()
            cluster = Cluster(folder, first.pid)
            cluster.reset()
            yield cluster

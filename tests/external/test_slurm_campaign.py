"""A campaign as a job array on a real Slurm."""

from helpers.campaigns import COMMAND, SMALLEST, write
from helpers.outside import require
from helpers.slurm_cluster import running_cluster, wait_until
from megatron_sdc.lab.campaign.results import read_campaign

require("tqdm")


def test_a_slurm_array_runs_every_part_and_a_restart_keeps_what_was_vouched_for(tmp_path):
    """Also a text file. The fault takes some steps to reach the 16-bit weights, which alone are hashed."""
    (tmp_path / "my text.txt").write_text(" ".join(map(str, range(1000))))
    study = write(
        tmp_path,
        f"data = 'my text.txt'\nranks = 2\nsteps = 24\nprotections = ['none', 'hashes']\n{SMALLEST}"
        "[flags]\nhashes = '--check-weight-hash-across-dp-replicas-interval 1'\n"
        "[[faults]]\nkernel = 'optimizer'\npattern = 'scale:1.0004'\nmode = 'permanent'\n"
        "rank = 0\nonset = 3\n",
    )
    out = tmp_path / "100% $HOME's"
    with running_cluster() as cluster:
        said = cluster.run(*COMMAND, study, "--dir", out, "--slurm-array", 2, "--sbatch=--time=10").stdout
        assert "of 2 parts" in said
        wait_until(lambda: not cluster.run("squeue", "--noheader").stdout, lambda: list(out.rglob("*")))
    done = read_campaign(out)
    assert len(done.runs) == done.study.planned_runs, [log.read_text() for log in out.glob("logs/slurm-*")]
    assert len(list(out.glob("logs/slurm-*"))) == 2
    hashed, unprotected = (run for run in done.runs if run.fault)
    assert (hashed.ending, hashed.detected_by) == ("stopped", "weight_hash")
    assert 3 <= hashed.resumed_from == hashed.last_step - 1
    assert hashed.corrupted_steps_kept == unprotected.corrupted_steps_kept == 22
    assert len(hashed.curves.loss) == 22 and hashed.strikes < unprotected.strikes

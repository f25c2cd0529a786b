"""The package as a stranger gets it: from a wheel or a git URL, outside the checkout."""

import json
import os
import re
import shutil
import sys
import tarfile
import zipfile
from sysconfig import get_path

import pytest

from helpers import ROOT
from helpers.outside import pip, require
from helpers.processes import run_command
from megatron_sdc.ops.unpack import ARCHIVE, FOLDERS

require("build")


def run(*command, **options):
    code, output = run_command(command, **options)
    assert code == 0, output[-4000:]
    return output


def files_in(root, *folders):
    paths = (path for folder in folders for path in (root / folder).rglob("*"))
    return {
        path.relative_to(root).as_posix()
        for path in paths
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """With the changes that are not committed yet."""
    copy = tmp_path_factory.mktemp("clone") / "megatron_sdc"
    skipped = shutil.ignore_patterns(
        ".git", ".venv", ".*_cache", "__pycache__", "*.egg-info", "build", "dist"
    )
    shutil.copytree(ROOT, copy, ignore=skipped)
    git = "git", "-C", copy, "-c", "user.name=Test", "-c", "user.email=test@example.org"
    for words in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *words)
    return copy


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """It is built from the source package, which lies beside it."""
    run(
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        out := tmp_path_factory.mktemp("dist"),
        clone,
    )
    return next(out.glob("*.whl"))


def test_the_wheel_and_the_source_package_are_whole(wheel):
    shipped, own = files_in(ROOT, *FOLDERS), files_in(ROOT, "megatron_sdc")
    assert {"patches/pretrain_gpt.patch", "launch_scripts/core.sh"} < shipped
    assert "megatron_sdc/py.typed" in own
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == own | {f"megatron_sdc/shipped/{name}" for name in shipped}
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as source:
        assert own | shipped | files_in(ROOT, "docs") <= {
            name.partition("/")[2] for name in source.getnames()
        }


def install(wanted, site):
    pip("install", "--no-build-isolation", "--no-compile", "--target", site, wanted)
    return site


def test_a_git_url_installs_the_same_files_as_the_wheel(wheel, clone, tmp_path):
    def installed(wanted, site):
        names = files_in(install(wanted, site), ".")
        # These two say where the package came from.
        paths = {name: site / name for name in names if not name.endswith(("/RECORD", "/direct_url.json"))}
        return {name: (path.read_bytes(), path.stat().st_mode) for name, path in paths.items()}

    from_git = installed(f"git+{clone.as_uri()}", tmp_path / "git")
    assert {"bin/megatron-sdc", "megatron_sdc/lab/demo/tour.py"} < from_git.keys()
    assert from_git == installed(wheel, tmp_path / "wheel")


def test_the_demo_runs_outside_the_checkout(wheel, tmp_path):
    site = install(wheel, tmp_path / "site")
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(
        sys.executable, "-c", "import megatron_sdc; print(megatron_sdc.__file__)", **there
    )

    command = sys.executable, site / "bin" / "megatron-sdc"
    output = run(*command, "demo", "--dir", "a b", **there)
    clean, repaired, stopped = re.findall(r"final weights: sha256 (\w+)", output)
    assert clean == repaired != stopped
    assert re.findall(r"INCIDENT at step (\d+): (\w+)", output) == [("5", "transient"), ("8", "hardware")]
    assert len(list(tmp_path.glob("a b/*/permanent/verdict.json"))) == 1

    run(*command, "unpack", "files", **there)
    assert files_in(tmp_path / "files", *FOLDERS) == files_in(ROOT, *FOLDERS) | {ARCHIVE}
    assert os.access(tmp_path / "files" / "launch_scripts" / "gpt_torchrun.sh", os.X_OK)


@pytest.mark.parametrize("megatron", ["0.19.0rc0+1a2b3c4", "0.23.0+1a2b3c4"])
def test_a_containers_own_builds_are_left_alone(wheel, tmp_path, megatron):
    """Their versions are shaped as NVIDIA's, and no index has them."""
    for name, version in {"torch": "2.6.0a0+ecf3bae40a.nv25.01", "megatron_core": megatron}.items():
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    asking = "install", "--dry-run", "--no-index", "--quiet", "--report", "report.json"
    run(
        sys.executable,
        "-m",
        "pip",
        *asking,
        wheel,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    planned = json.loads((tmp_path / "report.json").read_text())["install"]
    assert {package["metadata"]["name"] for package in planned} <= {"megatron-sdc"}


def test_the_dockerfile_installs_into_an_environment_without_pip(clone, tmp_path):
    """No image is built. Its lines run here, with a folder in place of /opt."""
    run(sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", tmp_path / "venv")
    (tmp_path / "megatron_sdc").mkdir()
    for line in (ROOT / "deploy" / "Dockerfile").read_text().replace("/opt/", f"{tmp_path}/").splitlines():
        if line.startswith("COPY "):
            run("cp", "-r", *line.split()[1:], cwd=clone)
        elif line.startswith("RUN "):
            # A venv made from a venv would not see this one's setuptools.
            run(sys.executable, "-m", *line.split()[1:], env=os.environ | {"PYTHONPATH": get_path("purelib")})
    run(tmp_path / "venv" / "bin" / "megatron-sdc", "unpack", "files", cwd=tmp_path)
    assert "supervise" in run(sys.executable, "-IS", tmp_path / "files" / ARCHIVE, "--help")

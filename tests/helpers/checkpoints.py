"""Folders of checkpoints: made up, or saved by a job."""

import json
import zipfile

from megatron_sdc import cli
from megatron_sdc.formats.checkpoints.catalog import Catalog, path_of

RECORD = {
    "schema": 1,
    "key": 7,
    "fingerprints": {"weights 00": 1},
    "files": {"__0_0.distcp": 4},
    "last_passes": {"weights": 9, "layer_audit": None},
    "doubt_from": 3,
    "devices": ["GPU-1"],
    "update_guard": {},
    "caveat": "",
    "is_rescue": False,
}
FOLDERS = "--save saved --load saved"


def save(folder, step, *, finished=True, recorded=True):
    path = path_of(folder, step)
    path.mkdir(parents=True)
    (path / "__0_0.distcp").write_bytes(b"data")
    if finished:
        with zipfile.ZipFile(path / "train_state.pt", "w") as state:
            state.writestr("step", str(step))
        Catalog(folder).point_to(step)
    if finished and recorded:
        (path / "sdc_record.json").write_text(json.dumps(RECORD | {"step": step}))
    return path


def saving(every):
    return f"{FOLDERS} --save-interval {every} --sdc-dir sdc"


def statuses(folder):
    catalog = Catalog(folder / "saved")
    return {step: catalog.checkpoint(step).status for step in catalog.steps}


def listing(folder, capsys):
    """What `megatron-sdc checkpoints --json` says."""
    capsys.readouterr()
    cli.main(["checkpoints", str(folder), "--json"])
    return json.loads(capsys.readouterr().out)

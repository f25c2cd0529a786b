"""What the commands that look at a run make of its folder."""

import json
import tracemalloc

from megatron_sdc import cli
from megatron_sdc.formats.device_ledger import Entry, add_entry
from megatron_sdc.formats.events import LONGEST_LINE, latest_events


def test_a_line_beyond_the_limit_costs_no_memory_and_no_other_event(tmp_path):
    with (tmp_path / "events.jsonl").open("wb") as file:
        file.write(json.dumps({"kind": "notice", "step": 1}).encode() + b"\n")
        file.seek(10 * LONGEST_LINE)
        file.write(b'{"kind": "notice", "step": 2}\n{"kind": "notice", "step": 3}\n')
    tracemalloc.start()
    try:
        events = latest_events(tmp_path, ["notice"], 9)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [event["step"] for event in events] == [1, 3]
    assert peak < 5 * LONGEST_LINE


def test_the_ledger_of_a_save_folder_is_that_runs(tmp_path, capsys):
    entry = Entry(kind="strike", device="GPU-1", node="n1", training="", step=5, last_pass=4, reason="once")
    add_entry(tmp_path / "sdc" / "ledger", entry)
    (tmp_path / "sdc" / "events.jsonl").touch()
    assert cli.main(["ledger", "list", str(tmp_path)]) == 0
    assert "GPU-1" in capsys.readouterr().out

"""`megatron-sdc ledger list|clear DIR`: shows or clears devices' strikes and quarantines."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from megatron_sdc.errors import SDCError, suggest
from megatron_sdc.formats.device_ledger import QUARANTINE, SCHEMA, STRIKE, DeviceLedger, StoredEntry
from megatron_sdc.formats.events import run_folder
from megatron_sdc.formats.io import printable, to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, dest="action")
    listing = actions.add_parser("list", help="list the devices that have strikes or are in quarantine")
    clearing = actions.add_parser("clear", help="forget what is held against devices")
    for action in (listing, clearing):
        action.add_argument(
            "dir", type=Path, metavar="DIR", help="the jobs' --sdc-ledger, or one job's --sdc-dir or --save"
        )
    listing.add_argument("--json", action="store_true", help="every entry, for scripts")
    clearing.add_argument("names", nargs="*", metavar="NAME", help="a device, or a node for all its devices")
    clearing.add_argument("--all", action="store_true", help="every device")


def main(options: argparse.Namespace) -> int:
    folder = options.dir
    with contextlib.suppress(SDCError):
        folder = run_folder(folder) / "ledger"
    if any(folder.glob("iter_[0-9]*")):
        raise SDCError(
            f"{str(folder)!r} is a save folder without records; give the job's --sdc-ledger or --sdc-dir"
        )
    if not folder.exists():
        raise SDCError(f"there is no ledger at {str(folder)!r}; a job with --sdc makes it")
    ledger = DeviceLedger(folder)
    for problem in ledger.problems:
        print(f"left out: {printable(problem)}", file=sys.stderr)
    if options.action == "clear":
        _clear(ledger, options.names, everything=options.all)
    elif options.json:
        entries = [{"time": filed.time.isoformat(), **to_json(filed.entry)} for filed in ledger.filed]
        print(json.dumps({"schema": SCHEMA, "entries": entries}, indent=2))
    else:
        others = " that can be read" if ledger.problems else ""
        print(_table(ledger.filed) if ledger.filed else f"The ledger has no entry{others}.")
    return 0


def _clear(ledger: DeviceLedger, names: list[str], *, everything: bool) -> None:
    if bool(names) == everything:
        raise SDCError("name the devices or nodes to clear, or give --all")
    known = {name: None for filed in ledger.filed for name in (filed.entry.device, filed.entry.node)}
    for name in names:
        if name not in known:
            hint = suggest(name, known) if known else "it is empty"
            raise SDCError(f"the ledger has nothing on {name!r}; {hint}")
    entries = [filed.entry for filed in ledger.filed]
    devices = {
        entry.device for entry in entries if everything or entry.device in names or entry.node in names
    }
    try:
        ledger.clear(filed for filed in ledger.filed if filed.entry.device in devices)
    except OSError as error:
        raise SDCError(f"cannot change the ledger {str(ledger.folder)!r}: {error.strerror}") from error
    print(printable(f"cleared: {', '.join(sorted(devices)) or 'nothing'}"))


def _quarantine_cell(entries: list[StoredEntry]) -> str:
    quarantines = [filed.entry for filed in entries if filed.entry.kind == QUARANTINE]
    if not quarantines:
        return "no"
    return "in drills" if all(entry.is_drill for entry in quarantines) else "YES"


def _table(entries: list[StoredEntry]) -> str:
    by_device: dict[str, list[StoredEntry]] = {}
    for filed in entries:
        by_device.setdefault(filed.entry.device, []).append(filed)
    rows = [["device", "node", "strikes", "quarantined", "latest (UTC)", "reason"]]
    for device, own in sorted(by_device.items()):
        strikes = sum(filed.entry.kind == STRIKE for filed in own)
        latest = own[-1]
        time = f"{latest.time:%Y-%m-%d %H:%M}"
        row = [device, latest.entry.node, str(strikes), _quarantine_cell(own), time, latest.entry.reason]
        rows.append(list(map(printable, row)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)

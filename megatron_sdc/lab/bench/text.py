"""A trial's record, for the terminal."""

from collections.abc import Iterator, Sequence

from megatron_sdc.core.startup_block import count, in_words
from megatron_sdc.lab.bench.suites import Record


def heading(record: Record) -> str:
    shape = record["shape"]
    return (
        f"== {record['suite']}: {count(record['ranks'], 'rank')}, {count(shape['layers'], 'layer')}, "
        f"hidden {shape['hidden']}, sequence {shape['sequence']}, {record['precision']}, "
        f"microbatches: {shape['microbatches']} of {shape['micro_batch']}"
    )


def report(record: Record) -> Iterator[str]:
    hardware = record["hardware"]
    where = f"{hardware['gpus']} x {hardware['gpu']}" if hardware["gpu"] else hardware["cpu"]
    yield (
        f"{where}, {count(hardware['cores'], 'core')}, {hardware['backend']}; "
        f"{record['parameters']:,} parameters on rank 0. Margins are 95% confidence intervals."
    )
    if "hashes" in record:
        yield from _hashes(record["hashes"])
        return
    if record["rounds"]:
        yield f"A plain step takes {1000 * record['plain_seconds']:.1f} ms; {record['rounds']} rounds."
    for table in (_overheads, _breakdowns, _memory, _long_run):
        yield from table(record)
    for arm in record["arms"]:
        yield from (f"NOT VALID, {arm['name']}: {problem}" for problem in arm["problems"])


def _table(*rows: Sequence[str]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    for first, *rest in rows:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        yield "  " + "   ".join([first.ljust(widths[0]), *cells]).rstrip()


def _share(estimate: Record | None) -> str:
    return f"{estimate['share']:+.2%} +- {estimate['margin']:.2%}" if estimate else ""


def _overheads(record: Record) -> Iterator[str]:
    def row(arm: Record) -> list[str]:
        return [
            "control (plain against plain)" if arm is record["arms"][1] else arm["name"],
            f"{1 + arm['overhead']['share']:.4f}" if arm["overhead"] else "",
            _share(arm["overhead"]),
            _share((arm.get("breakdown") or {}).get("total")),
            f"{arm['estimated']:.2%}" if "estimated" in arm else "",
        ]

    yield from _table(["arm", "ratio", "overhead", "sum of parts", "plan"], *map(row, record["arms"][1:]))


def _breakdowns(record: Record) -> Iterator[str]:
    for arm in record["arms"]:
        if "intervals" not in arm:
            continue
        parts = arm["breakdown"]["parts"] if arm["breakdown"] else {}
        rows = []
        for name in arm["intervals"] | parts:
            interval = arm["intervals"].get(name)
            if name == "snapshot" and arm["snapshot"]["place"] == "host":
                interval = arm["snapshot"]["interval"]
            part = parts.get(name)
            each = ""
            if part:
                seconds = part["share"] * (interval or 1) * arm["breakdown"]["megatron_seconds"]
                each = f"{1000 * seconds:.2f}"
            every = "" if interval is None else str(interval or "off")
            rows.append([name, every, str(arm["runs"].get(name, "")), each, _share(part)])
        yield from _table([arm["name"], "interval", "runs", "ms a run", "share"], *rows)


def _memory(record: Record) -> Iterator[str]:
    if not (memory := record["memory"]):
        return
    rows = [
        [
            name,
            *(in_words(size) for key in ("device", "host") for size in (peak[key], extra[key])),
            in_words(extra["device_first_step"]),
        ]
        for (name, peak), extra in zip(memory["peak"].items(), memory["extra"].values(), strict=True)
    ]
    device = "device" if record["hardware"]["gpu"] else "tensors"
    yield from _table(["peak memory", device, "extra", "host", "extra", f"{device} extra, step 1"], *rows)
    yield (
        f"  Peaks are above the {in_words(memory['model'])} of model and optimizer. "
        f"One layer's activations and gradients take {in_words(memory['one_layer'])}."
    )


def _long_run(record: Record) -> Iterator[str]:
    rows = [
        [
            str(stage["steps"]),
            _share(stage["overhead"]),
            "" if stage["device"] is None else in_words(stage["device"]),
            in_words(stage["host"]),
            f"{stage['python_blocks']:,}",
        ]
        for stage in record.get("long_run", ())
    ]
    if rows:
        yield from _table(["after steps", "overhead", "device", "host", "Python's blocks"], *rows)


def _hashes(hashes: Record) -> Iterator[str]:
    rows = []
    for name, seconds in hashes["seconds"].items():
        speed = hashes["speed_against"].get(name)
        against = f"{speed['ratio']:.2f}x +- {speed['margin']:.2f}" if speed else ""
        rows.append([name, f"{1000 * seconds:.3f}", f"{hashes['bytes'] / seconds / 1e9:.2f}", against])
    yield f"{hashes['tensors']} tensors, {in_words(hashes['bytes'])}, in one call; {hashes['rounds']} rounds."
    yield from _table(["", "ms", "GB/s read", "the fingerprint's speed"], *rows)
    copy = hashes["speed_against"]["copy"]["ratio"]
    yield (
        f"  The fingerprint reads at {copy / 2:.0%} of the copy's bandwidth if that counts bytes read plus "
        f"written, and at {copy:.0%} if it counts bytes read."
    )

"""What the references make of the results that the job's own devices got."""

from collections import Counter
from collections.abc import Sequence

from megatron_sdc.checks.readings import Readings
from megatron_sdc.diagnosis.bundle import Evidence
from megatron_sdc.diagnosis.comparison import Yardstick
from megatron_sdc.diagnosis.panel import Panel
from megatron_sdc.report.startup import count
from megatron_sdc.verdict.blame import Size


def weigh_recorded_results(
    panel: Panel, evidence: Evidence, runs: Sequence[Readings], yardstick: Yardstick
) -> list[str]:
    """A sentence for each. All ranks call it; those that are no sound reference give no `runs`."""
    recorded, own = evidence.contents("results", panel.device), []
    for result in recorded:
        theirs = Readings.from_tree(result["readings"]).on_host()
        comparable = runs if result["kind"] == panel.devices[panel.rank].kind else []
        own.append(min((_opinion(run, theirs, yardstick) for run in comparable), default=(0, ""))[1])
    said, lines = panel.world.gather(own), []
    for index, result in enumerate(recorded):
        opinion = "no reference is of its kind"
        if given := [row[index] for row in said.values() if row[index]]:
            words, votes = Counter(given).most_common(1)[0]
            opinion = f"{words} by {votes} of {count(len(given), 'reference')}"
        work = "training pass" if result["is_original"] else f"replay of rank {evidence.about.origin}'s work"
        lines.append(f"the job's rank {result['rank']} on {result['node']}, {work}: {opinion}.")
    return list(dict.fromkeys(lines))


def _opinion(run: Readings, theirs: Readings, yardstick: Yardstick) -> tuple[int, str]:
    """The lower the number, the closer the two are."""
    departure = yardstick.departure(run, theirs)
    if departure and departure.size == Size.LARGE:
        return 3, f"contradicted from {departure.tensor}"
    # A training pass seldom leaves sketches, and other bits alone may be rounding.
    bits = dict(zip((tap.name for tap in run.taps), run.fingerprints.tolist(), strict=True))
    for tap, fingerprint in zip(theirs.taps, theirs.fingerprints.tolist(), strict=True):
        if tap.name not in theirs.sketches and bits.get(tap.name, fingerprint) != fingerprint:
            return 2, f"not matched bit for bit from {yardstick.prefix}{tap.name}"
    return (1, "supported to within rounding") if departure else (0, "supported")

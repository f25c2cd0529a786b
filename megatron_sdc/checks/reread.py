"""Rules out a batch that was damaged in a host's memory, before a NaN or a spike is blamed on the data."""

from dataclasses import replace

from megatron_sdc.checks.base import Attempt, Check
from megatron_sdc.verdict.types import Attribution, Verdict
from megatron_sdc.verdict.votes import is_majority

_UNREAD = " This loader's samples cannot be read again, so damage in a host's memory is not ruled out."


def reread_batches(check: Check, attempt: Attempt, reproducible: Attribution) -> list[Attribution]:
    """Reads the step's samples again, and returns `reproducible` only if no rank now gets other ones.

    Otherwise the recompute gets the new ones. All ranks call it together.
    """
    gathered = check.peers.world.gather(attempt.work.read_batches_again())
    readers = [rank for rank, answers in gathered.items() if answers]
    damaged = [rank for rank in readers if any(gathered[rank])]
    is_unknown = not readers or any(None in answers for answers in gathered.values())
    # If most get other samples, the loader does not repeat.
    if is_unknown or (len(damaged) > 1 and is_majority(len(damaged), len(readers))):
        return [replace(reproducible, reason=reproducible.reason + _UNREAD)]
    if not damaged:
        return [reproducible]
    attempt.work.use_batches_read_again()
    return [
        Attribution(
            verdict=Verdict.TRANSIENT,
            check=check.name,
            reason=f"A batch of rank {rank} was damaged in its host's memory: it differs when read again.",
            ranks=(rank,),
            tensor="batch",
            # The GPU has had no part in it.
            is_strike=False,
        )
        for rank in damaged
    ]

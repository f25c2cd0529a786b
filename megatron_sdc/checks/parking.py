"""Keeps the step's gradients on the host while `observe` mode replays in their buffer, if there is room."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from megatron_sdc.checks.base import Check, CheckContext
from megatron_sdc.state.snapshots import free_host_bytes
from megatron_sdc.verdict.types import Attribution, Resolution, Verdict

# The copies take at most this share of what is free, since data loaders and saves go on allocating.
_MOST_OF_FREE = 0.8


@contextlib.contextmanager
def parked_gradients(context: CheckContext) -> Iterator[str]:
    """Parks the gradients on all ranks and yields an empty string, or yields why the buffer must stay as is.

    All ranks enter it together. A node that ran out of host memory would kill the job without a word.
    """
    world, nodes = context.peers.world, context.peers.nodes
    own = sum(gradient.nbytes for gradient in context.model.gradients().values())
    # All ranks look before any allocates.
    gathered = world.gather([own, free_host_bytes()])
    needed: Counter[str] = Counter()
    for rank, (size, _) in gathered.items():
        needed[nodes[rank]] += size
    short = [
        rank
        for rank, (_, free) in gathered.items()
        if free is not None and needed[nodes[rank]] > _MOST_OF_FREE * free
    ]
    with contextlib.ExitStack() as stack:
        if not short:
            has_failed = True
            with contextlib.suppress(RuntimeError, MemoryError):
                stack.enter_context(context.model.parked_gradients())
                has_failed = False
            short = [rank for rank, failed in world.gather(has_failed).items() if failed]
        if short:
            node = nodes[short[0]]
            yield f"{node} has no room in host memory for {-(-needed[node] >> 20)} MiB of gradients"
        else:
            yield ""


def without_attribution(check: Check, step: int, why: str) -> Resolution:
    """Reports a finding whose replays cannot run, because the gradients could not be parked."""
    text = f"{check.name} has a finding that observe mode cannot look into: {why}."
    # Most spikes are real, and an audit that has never passed may have met mere rounding.
    if check.is_last_resort or (check.is_audit and not check.last_passes):
        check.context.reporter.notice(step, check.name, text)
        return Resolution()
    attribution = Attribution(verdict=Verdict.INCONCLUSIVE, check=check.name, reason=text)
    return Resolution(check.dated([attribution]))

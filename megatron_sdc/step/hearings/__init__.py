"""The hearings of a cross-examination: each gathers the evidence that one kind of finding calls for.

Every rank runs every round. In each, all ranks pass their work the same distance around the ring and redo
what they receive, so nobody waits for a peer that took another path, and healthy ranks serve as the control
group. The evidence is then gathered on all ranks, which reach the same rulings.
"""

from dataclasses import astuple

from megatron_sdc.peers.group import Group
from megatron_sdc.verdict.blame import Departure


def gather_departures(world: Group, own: Departure | None) -> dict[int, Departure]:
    return {rank: Departure(*row) for rank, row in world.gather(own and astuple(own)).items() if row}

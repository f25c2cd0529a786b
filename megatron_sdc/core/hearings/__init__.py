"""The hearings of a cross-examination: each gathers the evidence that one kind of finding calls for.

Every rank runs every round. In each, all ranks pass their work the same distance around the ring and redo
what they receive, so nobody waits for a peer that took another path, and healthy ranks serve as the control
group. The evidence is then gathered on all ranks, which reach the same rulings.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from typing import Any

from megatron_sdc.comm.group import Group
from megatron_sdc.verdict.suspects import FirstMismatch


def gather_mismatches(world: Group, own: FirstMismatch | None) -> dict[int, FirstMismatch]:
    return {rank: FirstMismatch(*row) for rank, row in world.gather(own and astuple(own)).items() if row}


def gather_by_group(
    world: Group, own: Iterable[tuple[Sequence[int], Any]]
) -> list[tuple[tuple[int, ...], list[tuple[int, Any]]]]:
    """Each rank gives the ranks of each of its groups, and a finding or None.

    Returns the ranks of each group that has findings, and those, each with its rank.
    A group travels as a number, and its members are those that sent it. Lists would grow with ranks squared.
    """
    said = world.gather([(hash(tuple(ranks)), ranks.index(world.rank), found) for ranks, found in own])
    members: dict[int, dict[int, int]] = defaultdict(dict)
    findings: dict[int, list[tuple[int, Any]]] = defaultdict(list)
    for rank, rows in said.items():
        for group, group_rank, found in rows:
            members[group][group_rank] = rank
            if found:
                findings[group].append((rank, found))
    return [(tuple(rank for _, rank in sorted(members[g].items())), found) for g, found in findings.items()]

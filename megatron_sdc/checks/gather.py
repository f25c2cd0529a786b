"""Gathers of evidence for an attribution. They grow with the job, so no healthy step runs one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple

from megatron_sdc.comm.group import Group
from megatron_sdc.verdict.suspects import FirstMismatch


def gather_mismatches(world: Group, own: FirstMismatch | None) -> dict[int, FirstMismatch]:
    """Returns the first mismatch of each rank that has one. All ranks call it together."""
    return {rank: FirstMismatch(*row) for rank, row in world.gather(own and astuple(own)).items() if row}


def gather_by_group[T](
    world: Group, own: Iterable[tuple[Sequence[int], T | None]]
) -> list[tuple[tuple[int, ...], list[tuple[int, T]]]]:
    """Returns the ranks of each process group that has findings, and those findings, each with its rank.

    All ranks call it together. Each passes the ranks of each of its groups, with a JSON value or None.
    """
    # A group travels as a number, and its members are those that sent it. Lists would grow as ranks squared.
    gathered = world.gather([(hash(tuple(ranks)), ranks.index(world.rank), found) for ranks, found in own])
    members: dict[int, dict[int, int]] = defaultdict(dict)
    findings: dict[int, list[tuple[int, T]]] = defaultdict(list)
    for rank, rows in gathered.items():
        for group, group_rank, found in rows:
            members[group][group_rank] = rank
            if found:
                findings[group].append((rank, found))
    return [(tuple(rank for _, rank in sorted(members[g].items())), found) for g, found in findings.items()]

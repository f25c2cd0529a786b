"""Chooses the nodes that train, so that a spare changes the ranks of no healthy node that it need not."""

from collections import defaultdict
from collections.abc import Mapping, Sequence


def place(
    previous: Sequence[str], usable: Sequence[str], count: int, segment: int, domains: Mapping[str, str]
) -> list[str]:
    """Returns `count` nodes in the order of their ranks, or none if there are too few.

    Each run of `segment` nodes lies in one NVLink domain. `previous` is the last launch's placement, if there
    was one, and `usable` has the best nodes first.
    """
    free: dict[str, list[str]] = defaultdict(list)
    for node in usable:
        if node not in previous:
            free[domains.get(node, "")].append(node)
    segments = [list(previous[start : start + segment]) for start in range(0, count, segment)]
    for nodes in filter(None, segments):
        spares = free[domains.get(nodes[0], "")]
        if sum(node not in usable for node in nodes) <= len(spares):
            nodes[:] = [node if node in usable else spares.pop(0) for node in nodes]
        else:
            spares += [node for node in nodes if node in usable]
            nodes.clear()
    for nodes in segments:
        if not nodes:
            if not (roomy := [spares for spares in free.values() if len(spares) >= segment]):
                return []
            spares = min(roomy, key=lambda spares: max(map(usable.index, spares[:segment])))
            nodes[:], spares[:] = spares[:segment], spares[segment:]
    return [node for nodes in segments for node in nodes]

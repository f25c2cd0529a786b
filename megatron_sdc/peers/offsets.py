"""Which replicas witness each other's work."""

from collections import Counter
from collections.abc import Sequence

# NCCL keeps buffers for every peer that a rank has ever talked to, so the peers are few and fixed.
PEERS = 3


def on_same_node(offset: int, rings: Sequence[Sequence[str]]) -> int:
    """How many ranks have the peer at this distance on their own node."""
    return sum(node == nodes[(i + offset) % len(nodes)] for nodes in rings for i, node in enumerate(nodes))


def ring_offsets(*rings: Sequence[str]) -> list[int]:
    """Distances around rings of one size, given each rank's node, that leave the node where possible."""
    size = len(rings[0])
    per_node = max(count for nodes in rings for count in Counter(nodes).values())
    # The first three reach three different nodes, and share no divisor, so they connect the whole ring.
    wishes = [per_node, 2 * per_node + 1, 3 * per_node + 2]
    wishes += [per_node + 1, per_node - 1, per_node + 2, 1, 2, 3]
    offsets = [offset for offset in dict.fromkeys(wish % size for wish in wishes) if offset]
    offsets.sort(key=lambda offset: on_same_node(offset, rings))
    return offsets[:PEERS]

"""Which replicas witness each other's work."""

from collections import Counter
from collections.abc import Sequence

# NCCL keeps buffers for every peer that a rank has ever talked to, so the peers are few and fixed.
PEERS = 3


def ring_offsets(nodes: Sequence[str]) -> list[int]:
    """Distances around the ring of replicas, given each one's node, that leave the node where possible."""
    size = len(nodes)
    per_node = max(Counter(nodes).values())
    # The first three reach three different nodes, and share no divisor, so they connect the whole ring.
    wishes = [per_node, 2 * per_node + 1, 3 * per_node + 2]
    wishes += [per_node + 1, per_node - 1, per_node + 2, 1, 2, 3]
    offsets = [offset for offset in dict.fromkeys(wish % size for wish in wishes) if offset]
    offsets.sort(key=lambda offset: sum(nodes[i] == nodes[(i + offset) % size] for i in range(size)))
    return offsets[:PEERS]

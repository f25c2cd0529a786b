"""What it costs to open all connections at start-up."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megatron_sdc.comm.connections import open_connections
from megatron_sdc.comm.group import Group
from megatron_sdc.comm.ring import Peers
from megatron_sdc.lab.bench.scale_cluster import Cluster
from megatron_sdc.lab.bench.scale_step import Wire

CPU = torch.device("cpu")


@pytest.mark.parametrize("ranks", [512, 16_384])
def test_the_operations_and_the_peers_stay_few_in_a_large_job(ranks, monkeypatch):
    cluster, wire, gathered, broadcasts = Cluster(ranks, tensor=8, pipeline=4), Wire(ranks), [], []

    def all_gather(rows, own, group):
        gathered.append(len(rows) * own.nbytes)
        for row in rows:
            row.copy_(own)

    monkeypatch.setattr(dist, "all_gather", all_gather)
    monkeypatch.setattr(dist, "broadcast", lambda *args, group: broadcasts.append(group))
    # A group without weights is left alone.
    empty = SimpleNamespace(group="experts", tensors={})
    optimizer = SimpleNamespace(gathered_weights=list)
    model = SimpleNamespace(device=CPU, weights=lambda: [empty], optimizer=optimizer, tied_weights=list)
    with wire.connected():
        open_connections(Peers(cluster.layout, Group("world", CPU), cluster.nodes), model)
    assert (wire.calls, len(wire.peers), broadcasts, len(gathered)) == (16, 10, ["world"], 2)
    assert wire.bytes + sum(gathered) < 17 << 20

"""Which jobs give attention its own peers, where those are, and what the plan makes of them."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from megatron.core.parallel_state import RankGenerator

from megatron_sdc import SDCConfig
from megatron_sdc.comm.connections import open_connections
from megatron_sdc.comm.ring import Peers, Ring
from megatron_sdc.comm.topology import Layout
from megatron_sdc.core.plan import make_plan
from megatron_sdc.workload import Workload

NODES = [f"n{rank // 8}" for rank in range(256)]
# Qwen3-235B on 256 H100s, as Megatron-Bridge's performance recipe has it.
QWEN = {"tp": 2, "pp": 8, "ep": 32}
EXPERTS = Workload(
    microbatches=64,
    tokens=262_144,
    parameters=2e9,
    layers=12,
    head_in_layers=0,
    weight_bytes=2,
    gradient_bytes=4.5,
    mp_group_size=32,
)


def layout_of(tp, pp, ep, cp=1):
    """From the groups that Megatron makes of 256 ranks, with no tensor parallelism in the experts."""
    shared = {"pp": pp, "order": "tp-cp-ep-dp-pp"}
    dense = RankGenerator(tp=tp, cp=cp, ep=1, dp=256 // (tp * cp * pp), **shared)
    experts = RankGenerator(tp=1, cp=1, ep=ep, dp=256 // (ep * pp), **shared)
    firsts = [
        {rank: group[0] for group in groups for rank in group}
        for groups in (dense.get_ranks("tp"), dense.get_ranks("cp"), experts.get_ranks("ep"))
    ]
    partners = [[first[rank] for first in firsts] for rank in range(256)]
    stages = [rank // (256 // pp) for rank in range(256)]
    return Layout.of(stages, partners).with_attention([own[:2] for own in partners])


@pytest.mark.parametrize(
    ("sizes", "replicas", "of_attention"),
    [
        (QWEN, 1, 16),
        ({"tp": 2, "cp": 2, "pp": 8, "ep": 16}, 2, 8),
        ({"tp": 2, "pp": 8, "ep": 8}, 4, None),
        ({"tp": 4, "cp": 2, "pp": 16, "ep": 8}, 2, None),
        ({"tp": 8, "pp": 16, "ep": 1}, 2, None),
    ],
)
def test_attention_gets_peers_only_if_it_gains_by_them(sizes, replicas, of_attention):
    layout = layout_of(**sizes)
    own = layout.of_attention
    assert (layout.replicas, own and own.replicas) == (replicas, of_attention)


def test_each_peer_holds_the_same_heads_on_another_node():
    layout = layout_of(**QWEN)
    for rank in range(256):
        ring = Peers(layout, SimpleNamespace(rank=rank), NODES).of_attention.replicas
        peers = {ring.peer_at(offset) for offset in ring.offsets}
        assert len(peers) == 3
        assert {(peer % 2, peer // 32) for peer in peers} == {(rank % 2, rank // 32)}
        assert NODES[rank] not in {NODES[peer] for peer in peers}


def test_start_up_connects_those_peers(monkeypatch):
    connected = []
    monkeypatch.setattr(Ring, "connect", lambda ring: connected.append(ring))
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_process_group_ranks", lambda _: [0])
    monkeypatch.setattr(dist, "get_backend", lambda _: "gloo")
    peers = Peers(layout_of(**QWEN), SimpleNamespace(rank=0, handle="world"), NODES)
    optimizer = SimpleNamespace(gathered_weights=list)
    model = SimpleNamespace(device=torch.device("cpu"), weights=list, optimizer=optimizer, tied_weights=list)
    open_connections(peers, model)
    assert peers.of_attention.replicas in connected


def plan(attention_replicas, **fields):
    workload = dataclasses.replace(EXPERTS, attention_replicas=attention_replicas)
    made = make_plan(SDCConfig(**fields), workload, 1, ["H100"])
    return made, {check.name: check.interval for check in made.checks}


def test_it_shares_the_layer_audits_budget_and_interval():
    (_, before), (made, after) = plan(0, budget=1.5), plan(16, budget=1.5)
    assert "attention_audit" not in before
    assert after["attention_audit"] == after["layer_audit"] > before["layer_audit"]
    assert made.estimated_cost <= 0.015
    assert plan(16, layer_audit_interval=7)[1]["attention_audit"] == 7
    assert plan(16, layer_audit_interval=0)[1]["attention_audit"] == 0


def test_the_blind_spots_follow_whether_it_is_on():
    on, off = (plan(16, checks=checks)[0].blind_spots for checks in (None, ["layer_audit", "shard_audit"]))
    assert [any("not in attention" in spot for spot in spots) for spots in (on, off)] == [False, True]
    assert any("Attention has 16 replicas" in spot for spot in on)

"""Whatever a load or a script does to an optimizer's state, what a step reads of it is never stale."""

import copy
import weakref
from collections import defaultdict

import pytest
import torch

from helpers.engine import on_engine
from megatron_sdc.kernels.fingerprint import fingerprint, fingerprints
from megatron_sdc.kernels.update_sums import tile_sums


def load(inner):
    inner.load_state_dict(copy.deepcopy(inner.state_dict()))


def swap_data(inner):
    for master, state in inner.state.items():
        for tensor in (master, state["exp_avg"]):
            tensor.data = tensor.data + 1


def replace_moments(inner):
    for state in inner.state.values():
        state["exp_avg"], state["exp_avg_sq"] = state["exp_avg"] * 2, state["exp_avg_sq"] * 2


def exchange_states(inner):
    one, other, *_ = inner.state
    inner.state[one], inner.state[other] = inner.state[other], inner.state[one]


def reorder(inner):
    states = {master: dict(reversed(state.items())) for master, state in reversed(inner.state.items())}
    inner.state = defaultdict(dict, states)


def reorder_only_parameters(inner):
    inner.state = defaultdict(dict, reversed(inner.state.items()))


def drop_a_state(inner):
    del inner.state[next(iter(inner.state))]


def add_a_moment(inner):
    next(iter(inner.state.values()))["average"] = torch.ones(3)


def transpose_in_memory(inner):
    for state in inner.state.values():
        state["exp_avg"] = state["exp_avg"].t().contiguous().t()


def replace_groups(inner):
    inner.param_groups = [group | {"lr": group["lr"] / 2} for group in inner.param_groups]


def add_a_group(inner):
    inner.add_param_group({"params": [torch.zeros(5)]})
    step(inner)


CHANGES = (
    *(load, swap_data, replace_moments, exchange_states, reorder, reorder_only_parameters, drop_a_state),
    *(add_a_moment, transpose_in_memory, replace_groups, add_a_group),
)


def step(inner):
    for master in (master for group in inner.param_groups for master in group["params"]):
        master.grad = torch.randn_like(master)
    inner.step()


def made(kind):
    from transformer_engine.pytorch.optimizers import FusedAdam

    from megatron_sdc.mcore.optimizers.adam import Adam
    from megatron_sdc.mcore.optimizers.state_reader import Entry, StateReader

    groups = [{"params": [torch.randn(40, 30) for _ in range(2)], "lr": rate} for rate in (0.1, 0.2)]
    inner = {"fused": FusedAdam, "torch": torch.optim.AdamW}[kind](groups)
    entries = {
        f"{index}.{number}": Entry(inner, Adam(), index, master)
        for index, group in enumerate(groups)
        for number, master in enumerate(group["params"])
    }
    return inner, entries, StateReader(entries)


def assert_is_read_as_it_is(entries, reader):
    from megatron_sdc.interfaces import Shard

    expected, shards = {}, []
    for name, entry in entries.items():
        moments = {key: value for key, value in sorted(entry.state.items()) if value.ndim}
        expected |= {f"{name}.{key}": value for key, value in {"master": entry.master, **moments}.items()}
        flat = {key: moments[key].reshape(-1) if moments else None for key in ("exp_avg", "exp_avg_sq")}
        formula = entry.algorithm.coefficients(entry.inner, entry.group, entry.state)
        shards.append(Shard(name=name, slot=0, master=entry.master.view(-1), coefficients=formula, **flat))
    tensors = reader.tensors()
    assert list(tensors) == list(expected)
    assert fingerprints([*tensors.values()], 1).tolist() == [
        int(fingerprint(t, 1)) for t in expected.values()
    ]
    assert torch.equal(tile_sums(reader.shards([0] * len(entries))), tile_sums(shards))


@pytest.mark.parametrize("kind", ["torch", "fused"])
@on_engine
def test_each_change_is_seen_at_once(kind):
    for change in CHANGES:
        inner, entries, reader = made(kind)
        for act in (step, step, change):
            assert_is_read_as_it_is(entries, reader)
            act(inner)
        if change is drop_a_state:
            # The coefficients come from the first parameter of each group, which now has no count of steps.
            step(inner)
            for state in inner.state.values():
                state.get("step", torch.zeros(())).fill_(3)
        assert_is_read_as_it_is(entries, reader)


@pytest.mark.parametrize("kind", ["torch", "fused"])
@on_engine
def test_counters_go_back_and_no_moment_is_held(kind):
    inner, entries, reader = made(kind)
    at_first = reader.counters()
    step(inner)
    for state in inner.state.values():
        state["calls"] = 1
    after_one = reader.counters()
    for _ in range(2):
        step(inner)
        next(iter(inner.state.values()))["calls"] = 2
        reader.set_counters(after_one)
        assert {(int(s.get("step", 1)), s["calls"]) for s in inner.state.values()} == {(1, 1)}
    moment = weakref.ref(reader.tensors()["0.0.exp_avg"])
    reader.set_counters(at_first)
    assert (dict(inner.state), moment()) == ({}, None)
    assert list(reader.tensors()) == [f"{name}.master" for name in entries]

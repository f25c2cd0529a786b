"""The adapter and the injector, on Transformer Engine's own linears."""

import contextlib
import copy

import pytest
import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import nn

from helpers.engine import on_engine
from helpers.faults import site_of
from helpers.float8 import (
    INPUTS,
    KINDS,
    OUTPUTS,
    RECIPES,
    TOKENS,
    arguments,
    bits,
    both_passes,
    build,
    config_with,
    fp8_config,
    random,
    train_once,
    travelled,
)
from megatron_sdc.lab.faults import linear_sites, te_sites
from megatron_sdc.lab.faults.injector import Injector
from megatron_sdc.lab.faults.spec import parse_fault
from megatron_sdc.mcore import te
from megatron_sdc.mcore.patch import patched
from megatron_sdc.mcore.te.api import installed


def everything_about(module):
    state = installed().FP8GlobalStateManager.quantization_state
    return bits(
        [
            [[p.data, p.grad, getattr(p, "main_grad", None)] for p in module.parameters()],
            [[id(cast), te.stored_values(cast)] for cast in module._fp8_workspaces.values()],
            [te.scales(module), sorted(module.fp8_meta), torch.get_rng_state()],
            [id(state), state.is_first_fp8_module, state.autocast_depth, state.fp8_recipe is None],
            [len(members) for members in state.global_amax_buffer.values()],
            [len(queue) for queue in state.fp8_tensors_recompute_buffer],
            installed().activation_recompute_forward._is_first_fp8_module,
        ]
    )


@pytest.mark.parametrize("steps_before", [0, 2])
@on_engine
def test_a_peer_replays_from_saved_scales(steps_before):
    origin, config = build(), fp8_config()
    peer = copy.deepcopy(origin)
    peer.weight.main_grad = torch.zeros(peer.weight.shape)
    train_once(peer, config)
    for _ in range(steps_before):
        train_once(origin, config)
    saved = travelled(te.scales(origin))
    work = config, arguments(origin), random(TOKENS, OUTPUTS)
    expected = both_passes(origin, *work)

    before, own, scale = everything_about(peer), te.scales(peer), peer.fp8_meta["scaling_fwd"].scale
    with te.replaying(peer), patched(peer.weight, main_grad=torch.zeros(peer.weight.shape)):
        assert bits(both_passes(peer, *work)) != bits(expected)
        te.set_scales(peer, saved)
        loaded = scale.clone()
        assert bits(both_passes(peer, *work)) == bits(expected)
        assert torch.equal(scale, loaded)
    te.set_scales(peer, own)
    assert everything_about(peer) == before
    assert peer.fp8_meta["scaling_fwd"].scale is scale


@on_engine
def test_a_failed_replay_leaves_nothing_stashed_or_registered():
    in_flight, fresh, config = build(), build(), fp8_config()
    root = nn.ModuleList([in_flight, fresh])
    fresh.is_first_microbatch = False
    activation_recompute_forward = installed().activation_recompute_forward

    def first_pass(module):
        with te.autocast(config, 1), activation_recompute_forward(activation_recompute=True):
            module(*arguments(module))

    with patched(activation_recompute_forward, _is_first_fp8_module=[]):
        first_pass(in_flight)
        before, saved = everything_about(in_flight), te.scales(root)
        with pytest.raises(ZeroDivisionError), te.replaying(root), torch.random.fork_rng():
            assert fresh.is_first_microbatch
            first_pass(in_flight)
            first_pass(fresh)
            raise ZeroDivisionError
        te.set_scales(root, saved)
        assert everything_about(in_flight) == before
    assert not fresh.is_first_microbatch
    assert not [key for key in fresh.fp8_meta if "buffer" in key]


@on_engine
def test_autocast_leaves_out_the_layers_kept_in_bf16():
    config = fp8_config("mxfp8", first_last_layers_bf16=True, num_layers_at_end_in_bf16=0)
    for layer_number, is_on in ((1, False), (2, True)):
        with te.autocast(config, layer_number):
            assert installed().FP8GlobalStateManager.is_fp8_enabled() == is_on


def small_integers(*shape):
    values = torch.randint(-1, 2, shape).bfloat16()
    values.view(-1)[5] = 7
    return values


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recipe", [*RECIPES, None])
@on_engine
def test_multiply_is_exact(kind, recipe):
    module, config = build(kind), fp8_config(recipe)
    train_once(module, config)
    operands = small_integers(32, 2, INPUTS), small_integers(OUTPUTS, INPUTS), small_integers(32, 2, OUTPUTS)
    inputs, weight, gradient = (operand.double() for operand in operands)
    expected = inputs @ weight.T, gradient @ weight, gradient.flatten(0, 1).T @ inputs.flatten(0, 1)
    results = te.linear_of(module, config, 1).multiply(*operands)
    assert bits([result.double() + 0 for result in results]) == bits([product + 0 for product in expected])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("recipe", "fused"), [("delayed", True), ("mxfp8", False)])
@on_engine
def test_run_repeats_the_real_pass_on_any_copy_and_leaves_no_trace(kind, recipe, fused):
    module, neighbour, config = build(kind, fused), build(kind, fused), fp8_config(recipe)
    train_once(module, config)
    args, gradient = arguments(module), random(TOKENS, OUTPUTS)
    linear = te.linear_of(module, config, 1)
    operands = linear.operands(args, gradient)
    real = both_passes(module, config, args, gradient)

    module.register_forward_hook(lambda *_: pytest.fail("a hook fired"))
    before = everything_about(module), everything_about(neighbour), bits(operands)
    with torch.no_grad():
        results = linear.run(operands)
    assert bits(te.linear_of(neighbour, config, 1).run(travelled(operands))) == bits(results)
    assert (everything_about(module), everything_about(neighbour), bits(operands)) == before
    assert bits((results["output"], results["input_grad"])) == bits(real)
    assert set(results) == {
        "output",
        "input_grad",
        *(f"{name}.grad" for name, _ in module.named_parameters()),
    }


@contextlib.contextmanager
def struck(module, phase):
    injector = Injector()
    site = injector.add(parse_fault(f"rank=0,phase={phase},mode=permanent,pattern=scale:2"), "a test")
    injector.begin_step(1)
    with linear_sites.armed({module: [site]}, set(module.parameters())):
        yield site


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("phase", "position"), [("forward", 0), ("input_grad", 1), ("weight_grad", 2)])
@on_engine
def test_a_fault_strikes_its_gemm_in_the_module_and_in_its_copies(kind, phase, position):
    module, other, config = build(kind), build(kind), fp8_config()
    linear = te.linear_of(module, config, 1)
    factors = random(32, 2, INPUTS), random(OUTPUTS, INPUTS), random(32, 2, OUTPUTS)
    operands = linear.operands(arguments(module), random(TOKENS, OUTPUTS))
    products, results = linear.multiply(*factors), linear.run(operands)
    with struck(module, phase) as site:
        train_once(other, config)
        train_once(module, config)
        assert site.strikes == 1
        assert bits(linear.run(operands)) != bits(results)
        changed = [int((a != b).sum()) for a, b in zip(linear.multiply(*factors), products, strict=True)]
        assert changed == [int(i == position) for i in range(3)]
    assert bits(linear.run(operands)) == bits(results)


@pytest.mark.parametrize("kind", KINDS)
@on_engine
def test_a_weight_fault_strikes_only_the_stored_weight(kind):
    module, config = build(kind), fp8_config()
    linear = te.linear_of(module, config, 1)
    healthy = linear.weight.detach().clone()
    with struck(module, "weight") as site:
        linear.run(linear.operands(arguments(module), random(TOKENS, OUTPUTS)))
        assert site.strikes == 0
        train_once(module, config)
    assert (linear.weight != healthy).sum() == 1


@pytest.mark.parametrize(("kind", "recipe"), [*zip([*KINDS, "plain"], RECIPES[::-1], strict=True)])
@pytest.mark.parametrize("phase", ["fp8_input", "fp8_weight", "fp8_grad"])
@on_engine
def test_only_one_gemm_misreads_an_fp8_operand(kind, recipe, phase):
    def results(step):
        torch.manual_seed(0)
        module = build(kind)
        injector, site = site_of(f"phase={phase},step={step},pattern=flip:sign")
        with linear_sites.armed({module: [site]}, set()):
            passes = [
                both_passes(module, fp8_config(recipe), arguments(module), random(TOKENS, OUTPUTS), is_first)
                for is_first in (True, False)
            ]
        weight_grad = te_sites.first_weight(module).main_grad
        return [*map(bits, (*passes[0], passes[1], weight_grad))], injector.strike_log()

    healthy, _ = results(step=2)
    faulty, (record,) = results(step=1)
    is_grad = phase == "fp8_grad"
    assert [a != b for a, b in zip(healthy, faulty, strict=True)] == [not is_grad, is_grad, False, False]
    assert (record["format"], record["bits"]) == ("e5m2" if is_grad else "e4m3", [7])


@pytest.mark.parametrize("phase", ["forward", "input_grad", "weight_grad", "weight"])
def test_a_local_linear_is_faulty_on_a_scratch_weight_but_does_not_damage_it(phase):
    # Its constructor needs a device and process groups.
    module = ColumnParallelLinear.__new__(ColumnParallelLinear)
    nn.Module.__init__(module)
    module.weight = nn.Parameter(torch.ones(4, 4))
    plain = dict.fromkeys(("gradient_accumulation_fusion", "allreduce_dgrad", "sequence_parallel"), False)
    with struck(module, phase) as site:
        for calls, weight in enumerate((nn.Parameter(torch.ones(4, 4)), module.weight), start=1):
            inputs = torch.ones(4, 1, 4, requires_grad=True)
            module._forward_impl(input=inputs, weight=weight, bias=None, **plain).sum().backward()
            assert site.strikes == calls - (phase == "weight")


def test_without_an_engine_the_adapter_does_nothing():
    module, config = nn.Linear(2, 2), config_with()
    with te.replaying(module), te.autocast(config, 1):
        te.set_scales(module, te.scales(module))
    assert te.scales(module) is te.linear_of(module, config, 1) is None
    assert te.stored_values(module.weight).data_ptr() == module.weight.data_ptr()


def test_optimizer_state_reaches_every_tensor_in_place():
    parameter = nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    optimizer = torch.optim.Adam([parameter])
    optimizer.step()
    state = optimizer.state[parameter]
    # As Transformer Engine and Apex keep theirs.
    step, data, inverse, scale, master = (torch.ones(1) for _ in range(5))
    optimizer.param_groups[0]["step"] = step
    vars(state["exp_avg"]).update(_data=data, _scale_inv=inverse)
    optimizer._scales = {parameter: {"exp_avg": scale}}
    optimizer.param_groups_master = [{"params": [master, None]}]
    expected = [step, data, inverse, state["exp_avg_sq"], state["step"], scale, master]
    assert [t.data_ptr() for t in te.optimizer_state(optimizer)] == [t.data_ptr() for t in expected]


SPLIT = {"tensor_model_parallel_size": 2, "sequence_parallel": True, "fp8": "e4m3"}


@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        (SPLIT, ()),
        (SPLIT | {"fp8_recipe": "mxfp8"}, ("linear_", "_proj.")),
        (SPLIT | {"fp8_recipe": "mxfp8", "context_parallel_size": 2, "transformer_impl": "local"}, ()),
        (SPLIT | {"tp_comm_overlap": True}, ("linear_", "_proj.")),
        (SPLIT | {"symmetric_ar_type": "two_shot"}, ("linear_proj", "linear_fc2", "out_proj.")),
        ({"context_parallel_size": 2, "cp_comm_type": ["a2a", "p2p"]}, ("core_attention",)),
        ({"context_parallel_size": 2, "cp_comm_type": "a2a"}, ()),
        ({"num_moe_experts": 4}, ()),
        ({"num_moe_experts": 4, "moe_token_dispatcher_type": "flex"}, ("mlp.",)),
        ({"num_moe_experts": 4, "expert_tensor_parallel_size": 2}, ()),
    ],
)
def test_options_that_hide_an_exchange_are_known(options, hidden):
    assert te.hidden_collectives(config_with(**options)) == hidden

"""The table of Megatron's features: what is refused, what is lost, and in which words."""

import argparse
from types import SimpleNamespace

import pytest
import torch
from megatron.core.transformer.enums import AttnBackend
from megatron.training import arguments

from helpers.float8 import config_with
from megatron_sdc.errors import SDCError
from megatron_sdc.mcore import features, workload
from megatron_sdc.workload import Capability

FUSED_SWIGLU = {"gated_linear_unit": True, "bias_activation_fusion": True}


def test_every_option_is_one_that_megatron_has():
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser())
    known = {flag: action.dest for action in parser._actions for flag in action.option_strings}
    options = [feature.option for feature in features.FEATURES]
    assert [option for option in options if known.get(features.flag_for(option)) != option] == [
        # Some are derived from other flags, and the parser has Kitchen's only where that is installed.
        "gtp_weight_remat_size",
        "kitchen_config_file",
        "kitchen_recipe_number",
        "quant_recipe",
        "use_kitchen",
        # Only other releases have these.
        "use_layer_wise_param_layout",
        "chunked_optimizer_state_offload",
        # These come from the trainer and from the model.
        "loop_saves_checkpoints",
        "custom_manager_class",
        "dataloader_save",
        "attention_may_use_atomics",
        "compiles_experts_sum",
        "scans_on_gpu",
        "is_on_gpu",
    ]


def test_a_refusal_names_the_flag():
    with pytest.raises(SDCError, match=r"^--sdc does not support --yaml-cfg run\.yaml: Megatron then drops"):
        features.check_options(SimpleNamespace(yaml_cfg="run.yaml", fp4="e2m1"))


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"gtp_weight_remat_size": 2}, "--tensor-parallel-num-weight-shards"),
        ({"logits_load_directory": "d"}, "--logits-load-dir"),
        ({"hybrid_context_parallel": True}, "--hybrid-context-parallel"),
        ({"fp4": "e2m1"}, "--fp4-format"),
    ],
)
def test_a_loss_names_the_flag_of_this_release(options, flag):
    settings = SimpleNamespace(**options)
    features.check_options(settings)
    assert flag in features.unsupported(settings)[Capability.RERUN_STEP]
    (limit,) = features.limits(settings)
    assert limit.startswith(f"Without {flag} you would get back: the recompute")


@pytest.mark.parametrize(
    ("options", "has_undo"),
    [
        (
            {"cuda_graph_impl": None, "optimizer": "dist_muon", "fp8_param_gather": True, "qk_clip": True},
            True,
        ),
        ({"optimizer": "lion"}, False),
        ({"use_precision_aware_optimizer": True, "exp_avg_dtype": torch.bfloat16}, True),
        ({"use_precision_aware_optimizer": True, "exp_avg_dtype": "fp8"}, False),
        ({"use_precision_aware_optimizer": True, "fp8_param_gather": True, "fp8_recipe": "mxfp8"}, True),
        ({"use_precision_aware_optimizer": True, "fp8_param_gather": True, "fp8_recipe": "delayed"}, False),
    ],
)
def test_which_optimizers_can_be_undone(options, has_undo):
    assert (Capability.OPTIMIZER_STATE not in features.unsupported(SimpleNamespace(**options))) == has_undo


def test_each_lost_capability_has_all_its_reasons():
    settings = SimpleNamespace(embedding_min_norm=0.1, optimizer_cpu_offload=True, save=None)
    assert features.unsupported(settings) == {
        Capability.OPTIMIZER_STATE: "--optimizer-cpu-offload keeps state that cannot be put back; "
        "--embedding-min-norm keeps state that cannot be put back",
        Capability.RESCUE: "there is no --save",
    }


def storage(save="folder", has_own_layout=False, saves_data_loader=False):
    return SimpleNamespace(
        settings=SimpleNamespace(save=save),
        has_own_layout=lambda: has_own_layout,
        saves_data_loader=lambda: saves_data_loader,
    )


@pytest.mark.parametrize(
    ("checkpoints", "has_client", "why"),
    [
        (storage(), False, None),
        (None, False, "the loop saves its own checkpoints"),
        (storage(has_own_layout=True), False, "the script has a checkpoint manager of its own"),
        (storage(None), False, "there is no --save"),
        (storage("msc://bucket"), False, "--save is not a local folder"),
        (storage("msc://bucket"), True, None),
        (storage(saves_data_loader=True), False, "the data loader's state cannot be taken back"),
    ],
)
def test_the_trainer_decides_on_rescue_checkpoints(monkeypatch, checkpoints, has_client, why):
    monkeypatch.setattr(workload.MultiStorageClientFeature, "is_enabled", lambda: has_client)
    options = workload.checkpoint_options(checkpoints)
    assert features.unsupported(SimpleNamespace(save="stale"), **options).get(Capability.RESCUE) == why


@pytest.mark.parametrize(
    ("options", "device", "is_fused", "variable", "trace_points"),
    [
        ({}, "cpu", False, "1", []),
        (
            {"cross_entropy_loss_fusion": True},
            "cuda",
            True,
            "1",
            ["core_attention.input", "loss", "embeddings.weight"],
        ),
        ({}, "cuda", True, "0", ["embeddings.weight"]),
        ({"cross_entropy_loss_fusion": True, "deterministic_mode": True}, "cuda", True, "1", ["loss"]),
        ({"attention_backend": AttnBackend.unfused}, "cuda", True, "1", ["embeddings.weight"]),
        ({"attention_backend": "unfused"}, "cpu", True, "1", []),
        ({"attention_backend": AttnBackend.flash}, "cpu", True, "1", ["core_attention.input"]),
        ({"attention_backend": AttnBackend.fused}, "cpu", True, "1", ["core_attention.input"]),
        ({"params_dtype": torch.float32}, "cpu", True, "1", []),
        (
            {"attention_backend": "unfused", "transformer_impl": "local"},
            "cpu",
            True,
            "1",
            ["core_attention.input"],
        ),
        (FUSED_SWIGLU, "cpu", False, "1", []),
        (FUSED_SWIGLU | {"num_moe_experts": 4}, "cpu", False, "1", ["experts.input1_grad"]),
        (FUSED_SWIGLU | {"num_moe_experts": 4, "deterministic_mode": True}, "cuda", False, "1", []),
        ({"gated_linear_unit": True, "num_moe_experts": 4}, "cpu", False, "1", []),
    ],
)
def test_nondeterministic_kernels(monkeypatch, options, device, is_fused, variable, trace_points):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", variable)
    config = config_with(**{"params_dtype": torch.bfloat16} | options)
    kernels = features.describe_kernels(config, torch.device(device), is_fused=is_fused)
    assert list(kernels.unrepeatable) == trace_points

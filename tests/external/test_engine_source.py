"""Transformer Engine does not import without a GPU, so the names we rely on are checked in its source."""

import ast
import builtins
import contextlib
import dataclasses
import datetime
import functools
import re
import sys
import zipfile

import pytest
import torch
from megatron.core import fp8_utils
from megatron.core.transformer import TransformerConfig

from helpers import ROOT
from helpers.outside import downloaded

PACKAGE = ROOT / "megatron_sdc"
SOURCES = [
    *sorted((PACKAGE / "mcore" / "te").glob("*.py")),
    *(PACKAGE / "lab" / "faults" / f"{kind}_sites.py" for kind in ("te", "linear", "attention")),
]
REQUIREMENTS = {"oldest": "transformer-engine==2.16.0", "newest": "transformer-engine"}
_BASE = "module/base.py:TransformerEngineBaseModule"
_LINEAR = "module/linear.py:Linear"
_WITH_NORM = "module/layernorm_linear.py:LayerNormLinear"
_GROUPED = "module/grouped_linear.py:GroupedLinear"
_ALL_LINEARS = (
    "parallel_mode sequence_parallel tp_size fuse_wgrad_accumulation use_bias apply_bias return_bias"
)
_BLOCKS = "_rowwise_data _rowwise_scale_inv _columnwise_data _columnwise_scale_inv _fp8_dtype"
_DENSE = (
    "'weight' gemm_bias_unfused_add symmetric_ar_type ub_overlap_ag_fprop ub_overlap_rs_fprop "
    "ub_overlap_ag_dgrad ub_overlap_rs_dgrad ub_bulk_dgrad ub_bulk_wgrad"
)
# What a file (below transformer_engine/pytorch), a class or a function must have: top-level names,
# attributes or parameters. A name in quotes is a string that must occur in it.
RELIED_ON = {
    "__init__.py": "Linear LayerNormLinear GroupedLinear",
    _BASE: (
        "fp8 fp8_initialized fp8_meta fp8_meta_tensors_initialized quantizers _fp8_workspaces tp_group "
        "primary_weights_in_fp8 'fp8_checkpoint' 'fp8_group' 'scaling_fwd' 'scaling_bwd'"
    ),
    f"{_BASE}.init_fp8_metadata": "num_gemms",
    _LINEAR: f"{_ALL_LINEARS} {_DENSE} save_original_input",
    _WITH_NORM: f"{_ALL_LINEARS} {_DENSE}",
    _GROUPED: f"{_ALL_LINEARS} num_gemms 'weight' 'bias'",
    f"{_LINEAR}.forward": "inp is_first_microbatch",
    f"{_WITH_NORM}.forward": "inp is_first_microbatch",
    f"{_GROUPED}.forward": "inp m_splits is_first_microbatch",
    "module/linear.py": "general_gemm 'NN' 'NT' 'column' 'row'",
    "module/layernorm_linear.py": "general_gemm 'NN' 'NT' 'column'",
    "module/grouped_linear.py": "general_grouped_gemm 'NN' 'NT'",
    "module/linear.py:_Linear": "backward",
    "module/layernorm_linear.py:_LayerNormLinear": "backward",
    "module/grouped_linear.py:_GroupedLinear": "backward",
    "cpp_extensions/gemm.py:general_gemm": "layout 'TN'",
    "cpp_extensions/gemm.py:general_grouped_gemm": "layout 'TN'",
    "quantization.py:FP8GlobalState": "autocast_arguments fp8_tensors_recompute_buffer",
    "quantization.py:FP8GlobalStateManager": (
        "quantization_state reduce_and_update_fp8_tensors add_fp8_tensors_to_global_buffer "
        "'global_fp8_buffer_pos_fwd_recompute'"
    ),
    "quantization.py:DelayedScalingRecipeState": "scale amax_history",
    "distributed.py:activation_recompute_forward": "_is_first_fp8_module",
    "quantized_tensor.py:QuantizedTensor": "dequantize",
    "tensor/storage/float8_tensor_storage.py:Float8TensorStorage": "_data _scale_inv _transpose _fp8_dtype",
    "tensor/storage/mxfp8_tensor_storage.py:MXFP8TensorStorage": _BLOCKS,
    "tensor/storage/float8_blockwise_tensor_storage.py:Float8BlockwiseQTensorStorage": _BLOCKS,
    "attention/dot_product_attention/dot_product_attention.py:DotProductAttention": "unfused_attention",
    "optimizers/fused_adam.py:FusedAdam": "_scales 'step'",
}
# The words in our source that `is_known_elsewhere` cannot place, and that are not Transformer Engine's.
NOT_THE_ENGINES = " ".join(
    {
        "Python": "frozen kw_only strict",
        "torch": "BackwardCFunction _backward_cls _parameters allow_unused next_functions recurse",
        "optimizers": "param_groups param_groups_master params state",
        "Megatron": (
            "LinearWithGradAccumulationAndAsyncCommunication _forward_impl config ddp_config decoder layers "
            "grad_data grad_reduce_in_fp32 layer_number main_grad output_layer core_attention linear_ "
            "linear_fc2 linear_proj a2a all_gather delayed flex local hybrid self_attention unfused"
        ),
        "ours": (
            "_ fault fault_sites gemm_visitor input_grad inputs layer output output_gradient "
            "PLACES pattern phase rank reduction spec tokens_per_expert transfer weight_grad "
            "fp8_grad fp8_input fp8_weight undo works_on_bits"
        ),
    }.values()
)


@functools.cache
def parsed(wheel, file):
    path = zipfile.Path(wheel, f"transformer_engine/pytorch/{file}")
    return ast.parse(path.read_text(encoding="utf-8")) if path.exists() else None


def find(tree, dotted):
    for part in filter(None, dotted.split(".")):
        tree = next((node for node in getattr(tree, "body", ()) if getattr(node, "name", None) == part), None)
    return tree


def strings_in(scope):
    return {n.value for n in ast.walk(scope) if isinstance(n, ast.Constant) and isinstance(n.value, str)}


def names_in(scope):
    names = {repr(string) for string in strings_in(scope)}
    if isinstance(scope, ast.FunctionDef):
        return names | {node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)}
    for node in scope.body:
        match node:
            case (
                ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.AnnAssign(target=ast.Name(id=name))
            ):
                names.add(name)
            case ast.Assign(targets=[ast.Name(id=name)]):
                names.add(name)
            case ast.ImportFrom(names=aliases):
                names |= {alias.asname or alias.name for alias in aliases}
    for node in ast.walk(scope) if isinstance(scope, ast.ClassDef) else ():
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                names.add(name)
    return names


def missing_from(wheel, table):
    missing = []
    for place, names in table.items():
        file, _, dotted = place.partition(":")
        scope = find(parsed(wheel, file), dotted)
        present = names_in(scope) if scope else set()
        missing += [f"{place} {name}" for name in names.split() if name not in present]
    return missing


@pytest.fixture(scope="module", params=REQUIREMENTS)
def wheel(request):
    """Never installed: without its libraries, it would break importing Megatron."""
    # Which release is the newest is asked once a day.
    return downloaded(REQUIREMENTS[request.param], request.param == "newest" and datetime.date.today())


def test_the_engine_has_every_name_that_we_rely_on(wheel):
    assert missing_from(wheel, RELIED_ON) == []


def test_a_linear_with_a_norm_has_the_attributes_of_a_plain_one(wheel):
    """`multiply` skips the norm by giving them to a plain linear."""

    def attributes(place):
        file, _, name = place.partition(":")
        nodes = ast.walk(find(parsed(wheel, file), f"{name}.__init__"))
        return {
            node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        }

    only_for_initial_values = {"get_rng_state_tracker", "rng_tracker_name"}
    assert attributes(_LINEAR) - attributes(_WITH_NORM) - only_for_initial_values == {"save_original_input"}


FLOAT8_NAMES = {"kFloat8E4M3", "kFloat8E5M2"}


def attributes_in(scope):
    nodes = [node for node in ast.walk(scope) if isinstance(node, ast.Attribute)]
    return [node.attr for node in sorted(nodes, key=lambda node: node.lineno)]


def test_the_fp8_formats_have_the_names_that_the_injector_knows(wheel):
    assert set(attributes_in(parsed(wheel, "constants.py"))) >= FLOAT8_NAMES


def test_the_scores_are_the_first_matmul_of_unfused_attention(wheel):
    backends = parsed(wheel, "attention/dot_product_attention/backends.py")
    used = attributes_in(find(backends, "UnfusedDotProductAttention"))
    *scores, softmax, context = (n for n in used[used.index("baddbmm") :] if n.endswith(("bmm", "_softmax")))
    assert (set(scores), softmax, context) == ({"baddbmm", "bmm"}, "scale_mask_softmax", "bmm")


def test_the_checker_reports_what_is_missing(wheel):
    wrong = {
        "module/gone.py": "Linear",
        "module/linear.py": "general_grouped_gemm",
        "module/linear.py:Gone": "forward",
        _LINEAR: "num_gemms 'gone'",
        f"{_LINEAR}.forward": "m_splits",
    }
    assert missing_from(wheel, wrong) == [
        f"{p} {name}" for p, names in wrong.items() for name in names.split()
    ]


def foreign_words(source):
    """The attributes, keywords, one-word strings and engine imports that `source` does not itself define."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=word) | ast.keyword(arg=str(word)):
                used.add(word)
            case ast.Constant(value=str(word)) if word.isidentifier():
                used.add(word)
            case ast.ImportFrom(module=module, names=aliases) if module.startswith("transformer_engine"):
                used |= {alias.name for alias in aliases}
            case ast.FunctionDef(name=word) | ast.ClassDef(name=word):
                defined.add(word)
    return used - defined


def is_known_elsewhere(word):
    owners = (
        builtins,
        dict,
        list,
        str,
        contextlib,
        contextlib.ExitStack,
        dataclasses,
        functools,
        sys,
        fp8_utils,
    )
    owners += (torch, torch.Tensor, torch.dtype, torch.nn, torch.nn.Module, torch.autograd, TransformerConfig)
    return any(word in dir(owner) for owner in owners)


def unlisted(source):
    listed = set(re.findall(r"\w+", " ".join([*RELIED_ON, *RELIED_ON.values(), NOT_THE_ENGINES])))
    # Grouped experts number their parameters.
    listed |= {"weight0", "bias0", *FLOAT8_NAMES}
    return sorted(word for word in foreign_words(source) - listed if not is_known_elsewhere(word))


def test_the_table_has_every_name_that_the_adapter_uses():
    """A word that fails this belongs in RELIED_ON or, if it is someone else's, in NOT_THE_ENGINES."""
    source = "\n".join(path.read_text() for path in SOURCES)
    assert unlisted(source) == []
    assert set(NOT_THE_ENGINES.split()) <= foreign_words(source)


def test_a_forgotten_name_is_noticed():
    assert unlisted("module.wgrad_store.put(is_new=getattr(module, 'ub_name'))") == [
        "is_new",
        "ub_name",
        "wgrad_store",
    ]

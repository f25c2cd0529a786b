"""The recipes for a new model family, a new optimizer and a new feature. Each is there to be copied.

The first two run in a real job of three ranks, for which this file is also the training script.
"""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.pipeline_parallel import get_forward_backward_func

from helpers import ROOT, jobs
from megatron_sdc import SDCConfig, SDCLoop
from megatron_sdc.core.plan import make_plan
from megatron_sdc.errors import SDCError
from megatron_sdc.interfaces import Coefficients
from megatron_sdc.mcore import features
from megatron_sdc.mcore.features import FEATURES, REFUSED, Feature
from megatron_sdc.mcore.models import FAMILIES
from megatron_sdc.mcore.models.family import ModelFamily
from megatron_sdc.mcore.optimizers import OPTIMIZERS
from megatron_sdc.mcore.optimizers.algorithm import Algorithm
from megatron_sdc.workload import Capability, Workload

# A model family is a class in mcore/models/, and an entry in FAMILIES.


class Bert(ModelFamily):
    model_class = BertModel
    layers_path = "encoder.layers"
    traced = ("linear_", "core_attention", "embedding", "lm_head", "output_layer")

    def is_built_from(self, args):
        # The script chooses the model's class, so only a flag of its own gives a family away.
        return not args.bert_binary_head


def test_a_new_family_is_audited_under_its_own_names(tmp_path):
    job = run(tmp_path, "bert")
    job.assert_exit(86)
    assert job.outcomes == [(FAULTY_STEP, "hardware", [1], "stop")]
    assert job.verdict["tensor"] == "encoder.layers.1.mlp.linear_fc1.output"


def test_doctor_goes_without_the_estimate_of_a_new_family(tmp_path):
    job = run(tmp_path, "doctor", ranks=1)
    job.assert_exit(0)
    assert "there is no estimate for BertModel" in job.log


# An optimizer is a class in mcore/optimizers/, and an entry in OPTIMIZERS.


class RMSprop(Algorithm):
    name = "rmsprop"
    moments = 2
    first_moment = "momentum_buffer"

    def fits(self, group):
        return "alpha" in group

    def coefficients(self, inner, group, state):
        # torch divides the gradient by the root of `square_avg` before it adds it to the momentum.
        learning_rate = float(group["lr"])
        return Coefficients(keep=1, rate=learning_rate, unbias=1, epsilon=0, learning_rate=learning_rate)


def test_an_unknown_optimizer_has_no_undo():
    assert Capability.OPTIMIZER_STATE in features.unsupported(SimpleNamespace(optimizer="rmsprop"))


def test_a_new_optimizer_is_checked_and_its_state_is_restored(tmp_path):
    job = run(tmp_path, "rmsprop")
    job.assert_exit(0)
    assert job.notices == []
    assert [(i["step"], i["check"], i["ranks"]) for i in job.incidents] == [(FAULTY_STEP, "optimizer", [1])]


# A feature is an entry in FEATURES, in mcore/features.py.


def test_a_new_feature_can_be_refused(monkeypatch):
    entry = Feature("layer_drop", REFUSED, "a peer would skip other layers", when=lambda rate: rate > 0)
    monkeypatch.setattr(features, "FEATURES", [*FEATURES, entry])

    features.check_options(SimpleNamespace(layer_drop=0.0))
    with pytest.raises(SDCError, match=r"--sdc does not support --layer-drop 0\.1: a peer would skip"):
        features.check_options(SimpleNamespace(layer_drop=0.1))


def test_a_new_feature_can_cost_only_the_checks_that_it_defeats(monkeypatch):
    entry = Feature("compile_layers", Capability.LAYER_CALLS, "{flag} hides the layers from hooks")
    monkeypatch.setattr(features, "FEATURES", [*FEATURES, entry])

    unsupported = features.unsupported(SimpleNamespace(compile_layers=True, save="checkpoints"))
    assert unsupported == {Capability.LAYER_CALLS: "--compile-layers hides the layers from hooks"}
    sizes = {"microbatches": 8, "tokens": 4096, "parameters": 1e9, "layers": 8, "head_in_layers": 1}
    workload = Workload(**sizes, weight_bytes=2, gradient_bytes=8, unsupported=unsupported)
    intervals = {check.name: check.interval for check in make_plan(SDCConfig(), workload, 4, ["H100"]).checks}
    assert not intervals["layer_audit"]
    assert intervals["gradient"]


# The rest of this file is the training script: the example of an own loop, with a fault on rank 1.

FAULTY_STEP = 4


def run(folder, *words, ranks=3):
    return jobs.launch(folder, words, script=Path(__file__), ranks=ranks, only_flags=True, with_plugin=False)


def load_example():
    """Returns the example's globals. Its functions see what is changed in them."""
    return runpy.run_path(str(ROOT / "examples" / "own_loop.py"))["build"].__globals__


def train(example, model, optimizer, begin_fault):
    config = SDCConfig(dir=Path("sdc"), microbatch_audit_interval=1)
    with SDCLoop(config, model, optimizer) as loop:
        for step in range(1, FAULTY_STEP + 3):
            if step == FAULTY_STEP and dist.get_rank() == 1:
                begin_fault()
            loop.step(
                get_forward_backward_func(),
                forward_step_func=example["forward_step"],
                data_iterator=example["batches"](step),
                num_microbatches=example["MICROBATCHES"],
                seq_length=example["SEQUENCE"],
                micro_batch_size=example["MICRO_BATCH"],
            )


def train_bert():
    def build_bert(config, _, vocabulary, sequence):
        return BertModel(config, 0, bert_layer_local_spec, vocabulary, sequence, add_binary_head=False)

    def forward_step(data, model):
        text = next(data)["text"]
        losses, _ = model(text[:, :-1], torch.ones_like(text[:, :-1]), lm_labels=text[:, 1:])
        return losses, lambda losses: (losses.mean(), {})

    def spoil_a_linear():
        linear = model.module.module.encoder.layers[1].mlp.linear_fc1
        multiply = linear._forward_impl
        linear._forward_impl = lambda **operands: multiply(**operands) * 1.5

    example = load_example()
    example.update(GPTModel=build_bert, forward_step=forward_step)
    model, optimizer = example["build"]()
    train(example, model, optimizer, spoil_a_linear)


def train_with_rmsprop():
    def spoil_the_state():
        next(iter(part.optimizer.state.values()))["square_avg"].view(-1)[0] += 1

    example = load_example()
    model, optimizer = example["build"]()
    # Megatron builds no RMSprop, so it takes the place of Adam inside Megatron's wrapper.
    (part,) = optimizer.chained_optimizers
    groups = [{k: v for k, v in group.items() if k != "betas"} for group in part.optimizer.param_groups]
    part.optimizer = torch.optim.RMSprop(groups, momentum=0.9)
    optimizer.config.optimizer = "rmsprop"
    train(example, model, optimizer, spoil_the_state)


def ask_doctor():
    from megatron_sdc.lab.demo import TINY_GPT
    from megatron_sdc.ops.estimate import estimate

    print(*estimate([*TINY_GPT, "--bert-no-binary-head"], 3, 8, is_on_cpu=True))


if __name__ == "__main__":
    FAMILIES.insert(0, Bert())
    OPTIMIZERS.append(RMSprop())
    {"bert": train_bert, "rmsprop": train_with_rmsprop, "doctor": ask_doctor}[sys.argv[1]]()

"""Trains models of no known family in a loop of its own: each without protection, and then with it.

Each rank prints a line for each model, which says whether the two runs ended with the same weights.
"""

import argparse
import contextlib
import copy
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.multimodal.llava_model import LLaVAModel
from megatron.core.models.T5 import T5Model, t5_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    model_parallel_cuda_manual_seed,
)
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.module import Float16Module
from torch import nn

from megatron_sdc import SDCConfig, SDCLoop

VOCABULARY, SEQUENCE, BATCH, STEPS = 128, 16, 2, 4


def bert(config):
    options = {"add_binary_head": False, "share_embeddings_and_output_weights": True}
    model = BertModel(config, 0, bert_layer_local_spec, VOCABULARY, SEQUENCE, **options)
    return model, lambda run, text: run(text, torch.ones_like(text), lm_labels=text)[0]


def t5(config):
    encoder = t5_spec.get_t5_encoder_with_local_block_spec(config.num_layers)
    decoder = t5_spec.get_t5_decoder_with_local_block_spec(config.num_layers)
    model = T5Model(
        config, config, encoder, decoder, VOCABULARY, SEQUENCE, share_embeddings_and_output_weights=True
    )

    def losses(run, text):
        short = text[:, : SEQUENCE // 2]
        sides = (text, text), (short, short), (short, text)
        masks = [torch.ones(BATCH, 1, q.shape[1], k.shape[1]).triu(1).bool() for q, k in sides]
        return run(text, short, *masks, lm_labels=short)

    return model, losses


def llava(config):
    vision, projection = copy.copy(config), copy.copy(config)
    vision.vision_model_type, vision.num_layers, config.language_model_type = "clip", 1, "gpt"
    spec = get_gpt_layer_local_spec()
    projector = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    language = config, spec, VOCABULARY, 2 * SEQUENCE
    model = LLaVAModel(*language, vision, spec, True, projection, projector, img_h=8, img_w=8, patch_dim=4)
    model.model_type = ModelType.encoder_or_decoder

    def losses(run, text):
        images = (text / VOCABULARY).repeat(1, 12).view(BATCH, 3, 8, 8)
        tokens = text.index_fill(1, torch.tensor([0]), model.image_token_index)
        positions = torch.arange(SEQUENCE).expand_as(text)
        return run(images, tokens, positions, None, labels=text, loss_mask=torch.ones(text.shape))[0]

    return model, losses


class OwnClass(MegatronModule):
    """A tower of torch's linears before a GPT. It has only the attributes that Megatron's schedule needs."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        self.tower = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(2))
        spec = get_gpt_layer_local_spec()
        self.language = GPTModel(config, spec, VOCABULARY, SEQUENCE, share_embeddings_and_output_weights=True)

    def set_input_tensor(self, tensor):
        pass

    def forward(self, text):
        hidden = self.language.embedding(text, torch.arange(SEQUENCE).expand_as(text))
        for block in self.tower:
            hidden = block(hidden)
        return self.language(None, None, None, decoder_input=hidden, labels=text)


def own_class(config):
    return OwnClass(config), lambda run, text: run(text)


def train(build, protection):
    torch.manual_seed(1)
    model_parallel_cuda_manual_seed(1)
    precision = {"bf16": True, "params_dtype": torch.bfloat16}
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
    config = TransformerConfig(
        **sizes, **precision, transformer_impl="local", finalize_model_grads_func=finalize_model_grads
    )
    bare, losses = build(config)
    reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = DistributedDataParallel(config, reduction, Float16Module(config, bare))
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, **precision), [model])
    generator = torch.Generator().manual_seed(dist.get_rank())
    arguments = {
        "forward_step_func": lambda data, run: (losses(run, next(data)["text"]), lambda x: (x.mean(), {})),
        "num_microbatches": 1,
        "seq_length": SEQUENCE,
        "micro_batch_size": BATCH,
    }
    with SDCLoop(protection, model, optimizer) if protection else contextlib.nullcontext() as loop:
        for _ in range(STEPS):
            data = iter([{"text": torch.randint(VOCABULARY, (BATCH, SEQUENCE), generator=generator)}])
            if loop:
                loop.step(get_forward_backward_func(), data_iterator=data, **arguments)
                continue
            model.zero_grad_buffer()
            optimizer.zero_grad()
            get_forward_backward_func()(model=[model], data_iterator=data, forward_only=False, **arguments)
            optimizer.step()
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="+", choices=["bert", "t5", "llava", "own_class"])
    parser.add_argument(
        "--inject", action="append", default=[], help="a fault for a last run of the last model"
    )
    options = parser.parse_args()
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    intervals = {"layer_audit_interval": 1, "weight_check_interval": 1}
    for name in options.models:
        build = globals()[name]
        plain, protected = train(build, None), train(build, SDCConfig(dir=Path(name, "sdc"), **intervals))
        print(f"{name} is unchanged: {torch.equal(plain, protected)}", flush=True)
    if options.inject:
        train(build, SDCConfig(dir=Path("sdc"), inject=options.inject, evidence=True, **intervals))

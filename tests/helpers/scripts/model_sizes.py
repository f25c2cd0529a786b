"""Builds the demo's model, and prints what it has of parameters beside what `doctor` expects."""

import json
import types

from megatron.core.utils import unwrap_model

from megatron_sdc.lab.demo import train_gpt
from megatron_sdc.mcore.models import family_of, names
from megatron_sdc.mcore.trainers.base import Settings


class Counter:
    def on_train_start(self, context):
        models = unwrap_model(context.model)
        size = family_of(models[0]).estimate(
            Settings(types.SimpleNamespace(num_moe_experts=args.num_experts), args)
        )
        parameters = names.parameters_of(models)
        experts = sum(p.numel() for name, p in parameters.items() if ".experts." in name)
        dense = sum(p.numel() for model in models for p in model.parameters()) - experts
        expected = size.stages[models[0].pg_collection.pp.rank()]
        print("sizes:", json.dumps({"built": [dense, experts], "expected": expected}), flush=True)
        raise SystemExit


if __name__ == "__main__":
    args = train_gpt.parse_and_validate_args()
    train_gpt.parse_and_validate_args = lambda: args
    train_gpt.main([Counter()])

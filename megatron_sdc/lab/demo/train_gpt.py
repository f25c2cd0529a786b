"""An ordinary Megatron GPT script, since Megatron's wheel has none. It knows nothing of the checks."""

import hashlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from megatron.core.enums import ModelType
from megatron.training import pretrain, print_rank_0
from megatron.training.arguments import parse_and_validate_args

from megatron_sdc.mcore.compat import has_run_config
from megatron_sdc.mcore.compat.events import options_for_pretrain
from megatron_sdc.mcore.wheel import use_built_helpers

# Each imports what only its releases of Megatron have.
_gpt = importlib.import_module(f"megatron_sdc.lab.demo.{'gpt' if has_run_config() else 'older_gpt'}")
forward_step = _gpt.forward_step


class WeightDigest:
    def on_train_end(self, context: Any) -> None:
        digest = hashlib.sha256()
        for parameter in (p for chunk in context.model for p in chunk.parameters()):
            digest.update(parameter.detach().float().cpu().numpy().tobytes())
        print_rank_0(f"final weights: sha256 {digest.hexdigest()}")


def main(callbacks: Sequence[object] = (), step: Callable[..., Any] = forward_step) -> None:
    use_built_helpers()
    config, datasets = _gpt.configure(parse_and_validate_args())
    datasets.is_distributed = True
    pretrain(config, datasets, ModelType.encoder_or_decoder, step, **options_for_pretrain(callbacks))


if __name__ == "__main__":
    main([WeightDigest()])

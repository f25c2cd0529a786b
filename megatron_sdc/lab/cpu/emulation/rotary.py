"""YaRN's rotary table, which latent attention uses and Megatron builds inside a context for the GPU."""

import functools

from megatron.core.models.common.embeddings.yarn_rotary_pos_embedding import YarnRotaryEmbedding


def enable() -> None:
    build = YarnRotaryEmbedding.__init__

    @functools.wraps(build)
    def on_cpu(*args: object, **options: object) -> None:
        build(*args, **options | {"use_cpu_initialization": True})

    YarnRotaryEmbedding.__init__ = on_cpu

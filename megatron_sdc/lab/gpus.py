"""What a Megatron job needs to start on this machine's GPUs, whatever their number and their libraries."""

import importlib.util

WITHOUT_ENGINE = (
    *("--transformer-impl", "local"),
    *("--no-persist-layer-norm", "--no-masked-softmax-fusion", "--no-rope-fusion"),
)
"""The flags for Megatron's own layers, without the fusions whose kernels come from other packages."""
FP8_CAPABILITY = (8, 9)


def has_engine() -> bool:
    return importlib.util.find_spec("transformer_engine") is not None


def library_flags(*, with_engine: bool) -> list[str]:
    """Returns the flags that switch off what needs Transformer Engine or a missing kernel of Apex."""
    flags = [] if with_engine else list(WITHOUT_ENGINE)
    if not importlib.util.find_spec("fused_weight_gradient_mlp_cuda"):
        flags.append("--no-gradient-accumulation-fusion")
    return flags


def placement(rank: int, ranks: int, gpus: int) -> dict[str, str]:
    """Returns the variables that put a rank on a GPU, which it shares if there are more ranks than GPUs."""
    own = {"LOCAL_RANK": str(rank % gpus)}
    if ranks <= gpus:
        return own
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk through sockets.
    # Gloo cannot take its place: Megatron coalesces its gradient reduction, which gloo does only on a CPU.
    sockets = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return own | sockets | {"NCCL_HOSTID": f"node{rank}", "NCCL_MNNVL_ENABLE": "0"}

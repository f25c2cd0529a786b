"""Reads the batches that Megatron's data loader has served last a second time, from its dataset."""

from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from megatron_sdc.mcore import replay_state

# Megatron-LM and Megatron-Bridge each have a class of this name. It serves the dataset in order.
_SAMPLER = "MegatronPretrainingSampler"


def read_again(source: object, count: int) -> list[list[Any]]:
    """Returns two fresh readings of the latest `count` batches, or none if their samples are not known.

    They are not known if anything but Megatron's rerun machine stands between the loader and the step.
    """
    loader = getattr(source, "iterable", source)
    if not isinstance(loader, _BaseDataLoaderIter) or type(loader._index_sampler).__name__ != _SAMPLER:
        return []
    sampler: Any = loader._index_sampler
    served, rows = loader._num_yielded, range(*sampler.get_start_end_idx())
    stride = sampler.micro_batch_times_data_parallel_size
    starts = [sampler.consumed_samples + number * stride for number in range(served - count, served)]
    generators = replay_state.cpu_rng_state()
    try:
        return [
            [loader._collate_fn([loader._dataset[start + row] for row in rows]) for start in starts]
            for _ in range(2)
        ]
    except Exception:
        # The other ranks are waiting for this one's answer.
        return []
    finally:
        replay_state.set_cpu_rng_state(generators)

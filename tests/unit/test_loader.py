"""Batches are read again only where that gives the same samples and changes nothing."""

import random

import pytest
import torch
from megatron.training.datasets.data_samplers import MegatronPretrainingSampler
from torch.utils.data import DataLoader

from megatron_sdc.mcore import loader


class Numbers:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.tensor(index)


def iterator(dataset):
    return iter(DataLoader(dataset, batch_sampler=MegatronPretrainingSampler(100, 12, 2, 1, 3)))


def test_the_latest_batches_are_found_again():
    batches = iterator(Numbers())
    served = [next(batches).tolist() for _ in range(3)]
    assert [loader.read_again(loader.loader_of(batches), age).tolist() for age in (3, 2, 1)] == served


@pytest.mark.parametrize("is_blended", [False, True])
def test_a_dataset_with_a_generator_is_left_alone(is_blended):
    dataset, blend = Numbers(), Numbers()
    dataset.generator, blend.datasets = random.Random(0), [Numbers(), dataset]
    assert loader.loader_of(iterator(blend if is_blended else dataset)) is None


def test_so_is_a_loader_behind_other_code():
    assert loader.loader_of(batch for batch in iterator(Numbers())) is None

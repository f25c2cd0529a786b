"""Fingerprints of named tensors, taken at one time to be compared at a later one."""

from collections.abc import Mapping

import torch
from torch import Tensor

from megatron_sdc.fingerprint import fingerprints


class Seal:
    def __init__(self, tensors: Mapping[str, Tensor], key: int, device: torch.device) -> None:
        self.key, self._names, self._device = key, list(tensors), device
        self.values = self._read(tensors)

    def is_broken(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """A boolean scalar on the device. The host does not wait for it."""
        return torch.ne(self._read(tensors), self.values).any()

    def changed(self, tensors: Mapping[str, Tensor]) -> list[str]:
        differs = torch.ne(self._read(tensors), self.values).tolist()
        return [name for name, is_different in zip(self._names, differs, strict=True) if is_different]

    def _read(self, tensors: Mapping[str, Tensor]) -> Tensor:
        if not self._names:
            return torch.zeros(0, dtype=torch.int64, device=self._device)
        return fingerprints([tensors[name] for name in self._names], self.key).to(self._device)

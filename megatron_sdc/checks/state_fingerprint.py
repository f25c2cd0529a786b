"""Fingerprints of named tensors, taken at one time to be compared at a later one."""

from collections.abc import Mapping

import torch
from torch import Tensor

from megatron_sdc.kernels.fingerprint import fingerprints


class StateFingerprint:
    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        key: int,
        device: torch.device,
        earlier: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`earlier` has the fingerprints of those tensors that have been read already."""
        self.key, self._names, self._device = key, list(tensors), device
        self.values = self._read(tensors, earlier)

    def is_broken(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """A boolean scalar on the device. The host does not wait for it."""
        return torch.ne(self._read(tensors), self.values).any()

    def changed(self, tensors: Mapping[str, Tensor]) -> list[str]:
        differs = torch.ne(self._read(tensors), self.values).tolist()
        return [name for name, is_different in zip(self._names, differs, strict=True) if is_different]

    def _read(self, tensors: Mapping[str, Tensor], known: Mapping[str, Tensor] | None = None) -> Tensor:
        unread = [name for name in self._names if name not in (known or {})]
        values = torch.zeros(0, dtype=torch.int64, device=self._device)
        if unread:
            values = fingerprints([tensors[name] for name in unread], self.key).to(self._device)
        if known and len(unread) < len(self._names):
            by_name = {**known, **dict(zip(unread, values, strict=True))}
            return torch.stack([by_name[name] for name in self._names])
        return values

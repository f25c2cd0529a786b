"""Fingerprints of the committed weights and optimizer state, which show any change between two updates."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from megatron_sdc.interfaces import OptimizerAdapter
from megatron_sdc.kernels.fingerprint import derive_key, fingerprints


class StateFingerprint:
    """The fingerprints of named tensors, taken at one time to be compared at a later one."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        key: int,
        device: torch.device,
        earlier: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Reads `tensors`, except those whose fingerprints under this key are in `earlier`."""
        self.key = key
        self._names = list(tensors)
        self._device = device
        self.values = self._read(tensors, earlier or {})

    def differs_from(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Returns a boolean scalar on the device, for which the host does not wait."""
        return torch.ne(self._read(tensors, {}), self.values).any()

    def changed(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """Returns the names of the tensors that have changed. The host waits for the device."""
        differs = torch.ne(self._read(tensors, {}), self.values).tolist()
        return [name for name, is_different in zip(self._names, differs, strict=True) if is_different]

    def _read(self, tensors: Mapping[str, Tensor], known: Mapping[str, Tensor]) -> Tensor:
        unread = [name for name in self._names if name not in known] if known else self._names
        if not unread:
            values = torch.zeros(0, dtype=torch.int64, device=self._device)
        else:
            values = fingerprints([*map(tensors.__getitem__, unread)], self.key).to(self._device)
        if len(unread) == len(self._names):
            return values
        by_name = {**known, **dict(zip(unread, values, strict=True))}
        return torch.stack([by_name[name] for name in self._names])


class CommittedFingerprints:
    """The fingerprints of this rank's masters, moments and own weights, as of the last commit.

    A training script may change weights on purpose, and a faulty parameter gather may damage them. To tell
    the two apart, this class also notes whether the weights changed while a gather ran.
    """

    state: StateFingerprint
    """The fingerprint of the masters and moments. It exists from the first `take` on."""

    def __init__(self, optimizer: OptimizerAdapter, device: torch.device) -> None:
        self._optimizer = optimizer
        self._device = device
        self._next_key = derive_key("optimizer")
        self.weights = StateFingerprint({}, self._next_key, device)
        self.are_checked = False
        """Whether a check compares them on every step. Only then are the gathers watched."""
        self._written: dict[str, Tensor] = {}
        self.changed_in_gather: Tensor | None = None
        """Whether the latest update's gather changed own weights. It is None if that gather is overlapped."""
        self._changed_before_step: Tensor | None = None
        """Whether own weights changed between the commit and the forward that runs an overlapped gather."""
        self._changed_in_forced_gather = False

    def take(self, state: Mapping[str, Tensor], *, follows_update: bool, is_late: bool) -> None:
        """Fingerprints the optimizer's `tensors` and the own weights as they are now.

        A late one takes in what a script has changed since the update, but not what a gather has.
        """
        key = self._next_key
        self.state = StateFingerprint(state, key, self._device)
        if not (is_late and self.gather_may_have_changed_weights(is_after_forward=False)):
            # Ranks compare these fingerprints, so one that is kept must have the key of those that are not.
            shared_key = self.weights.key if is_late else key
            written = self._written if follows_update else {}
            self.weights = StateFingerprint(self._optimizer.own_weights(), shared_key, self._device, written)
        self._next_key = derive_key(key)
        self._written = {}
        self._changed_before_step = None

    def any_changed(self) -> Tensor:
        """Returns a boolean scalar on the device, for which the host does not wait."""
        state, weights = self._optimizer.tensors(), self._optimizer.own_weights()
        return self.state.differs_from(state) | self.weights.differs_from(weights)

    def before_update(self) -> None:
        self._written = {}

    def before_gather(self, weights: Mapping[str, Tensor]) -> None:
        """Fingerprints weights as the update has just written them, before a gather can damage them."""
        if weights:
            self._written |= zip(weights, fingerprints(list(weights.values()), self._next_key), strict=True)

    def after_update(self) -> None:
        """Notes whether the update's gather has left this rank's own weights as they were written."""
        self.changed_in_gather = None
        self._changed_in_forced_gather = False
        if self._written:
            own = self._optimizer.own_weights()
            now = fingerprints([own[name] for name in self._written], self._next_key)
            self.changed_in_gather = torch.ne(now, torch.stack([*self._written.values()])).any()

    def before_step(self) -> None:
        """Notes whether the weights have changed before the forward, in which an overlapped gather runs."""
        if self.are_checked and self._is_gather_overlapped():
            self._changed_before_step = self.weights.differs_from(self._optimizer.own_weights())

    @contextlib.contextmanager
    def watching_forced_gather(self) -> Iterator[None]:
        """Goes around an overlapped gather that is forced for an evaluation or a save. The host waits."""
        before = StateFingerprint(self._optimizer.own_weights(), self._next_key, self._device)
        yield
        self._changed_in_forced_gather |= bool(before.differs_from(self._optimizer.own_weights()))

    def gather_may_have_changed_weights(self, *, is_after_forward: bool) -> bool:
        """Returns False only if a change to the weights was seen to happen outside every gather."""
        if self._optimizer.gathers_between_steps:
            return True
        is_unseen = self._is_gather_overlapped() and is_after_forward and not self._changed_before_step
        return is_unseen or self._changed_in_forced_gather or bool(self.changed_in_gather)

    def _is_gather_overlapped(self) -> bool:
        return self._optimizer.is_sharded and self.changed_in_gather is None

"""A sum of gradients must have the sum of their checksums. Every replica would accept one that does not."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, get_process_group_ranks

from megatron_sdc.checks.base import Attempt, Check, Contribution
from megatron_sdc.checks.costs import cost_of_reading
from megatron_sdc.checks.grad_stats import Summed, summed_reductions
from megatron_sdc.comm.all_reduce import cancelling
from megatron_sdc.comm.group import Group
from megatron_sdc.comm.ring import Peers
from megatron_sdc.interfaces import ModelAdapter, Workload
from megatron_sdc.kernels.checksum import BANDS, COLUMNS, SQUARES, SUMS
from megatron_sdc.kernels.fingerprint import fingerprint
from megatron_sdc.kernels.transfers import upload

_UNITS_OF_ROUNDING = 4
_MOST_STEPS_BETWEEN_TURNS = 100


class _Account(NamedTuple):
    """This rank's part in the reductions of one group."""

    sent: Tensor
    squared_room: Tensor
    received: Tensor
    rows: int
    band: int


class CollectiveCheck(Check):
    """What all ranks of the job sent, less what they received, must be zero but for rounding.

    Each group has a book of its own in the step's tally, of the same size for any number of replicas. Groups
    take turns with a finer one. If a book fails, each group does its own sums, which tell where.
    """

    name = "collective"
    purpose = "a checksum goes through the gradient reduction"
    needs_copies = 2
    is_of_the_pass = False

    def __init__(self, job: ModelAdapter, peers: Peers, interval: int) -> None:
        super().__init__(job, peers, interval)
        self.slack: dict[ProcessGroup, float] = defaultdict(lambda: 1.0)
        """The factor on each group's tolerance. It grows if healthy reductions round more than expected."""
        self.groups: dict[ProcessGroup, Tensor] = {}
        """After a finding: by how much this rank's result exceeds it, in each of its groups."""
        self.books: dict[ProcessGroup, int] = {}
        self.book_count = 0

    @staticmethod
    def cost(workload: Workload) -> float:
        return cost_of_reading(workload.reduced_bytes, workload)

    def prepare(self, attempt: Attempt) -> None:
        self._summed = summed_reductions(attempt.observers, with_results=True)

    def inspect(self, attempt: Attempt) -> Contribution:
        by_group: dict[ProcessGroup, list[Summed]] = defaultdict(list)
        for summed in self._summed:
            if summed.reduction.group.size() > 1:
                by_group[summed.reduction.group].append(summed)
        accounts = {group: self._account(group, buckets) for group, buckets in by_group.items()}
        if not self.book_count:
            self._number_books(list(accounts))
        bands = max(BANDS // self.book_count, 1)
        finer_count = math.ceil(self.book_count / _MOST_STEPS_BETWEEN_TURNS) if bands < BANDS else 0
        sizes = [self.book_count * bands, finer_count * BANDS]
        own = torch.zeros(2 * sum(sizes) * COLUMNS + 4, dtype=torch.float64, device=self.job.device)
        (books, finer_books), digests = own[:-4].view(2, -1, COLUMNS).split(sizes, dim=1), own[-4:]
        for group, account in accounts.items():
            book, balance = self.books.get(group, 0), _balance(account, group)
            place, turn = divmod(book, _MOST_STEPS_BETWEEN_TURNS)
            if finer_count and turn == attempt.step % min(self.book_count, _MOST_STEPS_BETWEEN_TURNS):
                finer_books[:, place * BANDS :][:, : len(account.sent)] += balance
            padded = torch.nn.functional.pad(balance, (0, 0, 0, -len(account.sent) % bands))
            books[:, book * bands : (book + 1) * bands] += padded.view(2, -1, bands, COLUMNS).sum(1)
            if account.rows < group.size():
                digests += cancelling(fingerprint(account.received, attempt.key), group, account.rows)

        def judge(totals: Tensor) -> bool | Tensor:
            is_even = self._gap(*totals[:-4].view(2, -1)) <= 1 and not totals[-4:].any()
            return False if is_even else self._look_closer(accounts)

        return Contribution(own, judge)

    def _number_books(self, groups: Sequence[ProcessGroup]) -> None:
        """In a shared book, a group with large gradients would hide another's errors in its rounding."""
        names = [(group.size(), *get_process_group_ranks(group)[:2]) for group in groups]
        known = sorted({tuple(name) for theirs in self.peers.world.gather(names).values() for name in theirs})
        self.books = {group: known.index(name) for group, name in zip(groups, names, strict=True)}
        self.book_count = max(len(known), 1)

    def _look_closer(self, accounts: dict[ProcessGroup, _Account]) -> Tensor:
        self.groups = {}
        for group, account in accounts.items():
            own = torch.cat([_balance(account, group), account.sent[None]])
            own = torch.nn.functional.pad(own, (0, 0, 0, BANDS - len(account.sent)))
            difference, squared_room, expected = Group(group, self.job.device).total(own)[:, account.band]
            # Unless other rows share its band, a rank can tell whether its own copy is the wrong one.
            self.groups[group] = self._gap(
                account.received - expected if account.rows <= BANDS else difference, squared_room
            )
        return torch.stack([torch.zeros((), device=self.job.device), *self.groups.values()]).amax() > 1

    def _gap(self, difference: Tensor, squared_room: Tensor) -> Tensor:
        # What is not finite is the gradient check's finding, or the loss scaler's business.
        return (difference.abs() / squared_room.sqrt()).nan_to_num(0, 0).amax()

    def _account(self, group: ProcessGroup, buckets: Sequence[Summed]) -> _Account:
        before = [summed for summed in buckets if not summed.reduction.is_done]
        terms = []
        for reduction, _ in before:
            kind = torch.finfo(reduction.rows.dtype)
            # Each of a ring's additions rounds, in any order. So does the checksum itself.
            unit = _UNITS_OF_ROUNDING * (math.sqrt(group.size()) * kind.eps / 2 + 4 * torch.finfo().eps)
            unit *= self.slack[group]
            underflow = kind.smallest_normal**2 * reduction.rows.shape[1]
            terms.append((reduction.factor, group.size() * unit**2, underflow))
        factor, squared_unit, underflows = upload(terms, self.job.device, torch.float64).t()[..., None, None]
        columns = torch.stack([summed.columns for summed in before])
        sent = columns[:, SUMS] * factor
        squared_room = squared_unit * (columns[:, SQUARES] * factor**2 + sent**2 + underflows)
        after = torch.stack([summed.columns[SUMS, 0] for summed in buckets if summed.reduction.is_done])
        rows, row = len(before[0].reduction.rows), before[0].reduction.own_row
        return _Account(sent.sum(0), squared_room.sum(0), after.sum(0), rows, row % BANDS)


def _balance(account: _Account, group: ProcessGroup) -> Tensor:
    books = torch.stack([account.sent, account.squared_room])
    books[0, account.band] -= account.received * (account.rows / group.size())
    return books

"""The tests whose answers are known, so that a wrong one needs no vote."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_sdc.checks.replay.known_attention import attends_rightly
from megatron_sdc.checks.replay.known_matmuls import copies_exactly, multiplies_exactly
from megatron_sdc.interfaces import Attention, Linear, ModelAdapter


@dataclass(frozen=True)
class KnownAnswer:
    name: str
    failing: str
    """What a rank does that fails it."""
    run: Callable[[ModelAdapter, Any, int], bool | None]
    most_seeds: int | None = None
    """For a test that tries every bit both ways with each seed."""

    def passes(
        self, job: ModelAdapter, kernels: Collection[Linear | Attention], seeds: Sequence[int]
    ) -> bool | None:
        """None if it cannot run, say for lack of memory. That counts neither way."""
        passed = None
        with contextlib.suppress(Exception):
            for kernel in kernels:
                for seed in seeds[: self.most_seeds]:
                    if (result := self.run(job, kernel, seed)) is False:
                        return False
                    passed = passed or result
            return passed
        return None


INTEGERS = KnownAnswer("the small-integer test", "multiplies small integers wrongly", multiplies_exactly)
COPIES = KnownAnswer("the copy test", "changes bits that a matmul should only copy", copies_exactly, 2)
ATTENTION = KnownAnswer("the attention test", "gets a known answer of attention wrong", attends_rightly, 2)


def tests_of(
    linears: Collection[Linear], attentions: Collection[Attention]
) -> dict[KnownAnswer, Collection[Linear | Attention]]:
    return {INTEGERS: linears, COPIES: linears, ATTENTION: attentions}

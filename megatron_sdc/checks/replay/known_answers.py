"""The known-answer tests, which show that a device is faulty without a vote.

Two healthy devices may round real work differently. These tests run a layer's own kernels, in their real
shapes and with no collective, on operands for which healthy devices cannot differ. A wrong answer proves a
fault. A right one does not rule one out, since real faults depend on the values.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_sdc.checks.replay.known_attention import attends_correctly
from megatron_sdc.checks.replay.known_matmuls import copies_exactly, multiplies_exactly
from megatron_sdc.interfaces import Attention, Linear, ModelAdapter


@dataclass(frozen=True)
class KnownAnswer:
    """One known-answer test, for linears or for attention."""

    name: str
    failing: str
    """What a rank that fails the test does, as words that follow "Rank 3" in a message."""
    run: Callable[[ModelAdapter, Any, int], bool | None]
    """Tests one Linear or Attention with one seed. It returns None if the test does not apply."""
    most_seeds: int | None = None
    """A test that tries every bit both ways with each seed needs only a few seeds."""

    def passes(
        self, model: ModelAdapter, kernels: Collection[Linear | Attention], seeds: Sequence[int]
    ) -> bool | None:
        """Runs the test on this rank alone, for each kernel and seed. Returns whether all were right.

        Returns None if it applies to no kernel or cannot run, say for lack of memory. That proves nothing.
        """
        passed = None
        try:
            for kernel in kernels:
                for seed in seeds[: self.most_seeds]:
                    result = self.run(model, kernel, seed)
                    if result is False:
                        return False
                    passed = passed or result
        except Exception:
            return None
        return passed


INTEGERS = KnownAnswer("the small-integer test", "multiplies small integers wrongly", multiplies_exactly)
COPIES = KnownAnswer(
    "the copy test", "changes bits that a matmul should only copy", copies_exactly, most_seeds=2
)
ATTENTION = KnownAnswer(
    "the attention test", "gets a known answer of attention wrong", attends_correctly, most_seeds=2
)


def known_answer_tests(
    linears: Collection[Linear], attentions: Collection[Attention]
) -> dict[KnownAnswer, Collection[Linear | Attention]]:
    """Returns each test with the kernels that it is to run on."""
    return {INTEGERS: linears, COPIES: linears, ATTENTION: attentions}

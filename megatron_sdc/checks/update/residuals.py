"""Attributes masters that have not moved as the optimizer's moments say that they should."""

from dataclasses import replace

from megatron_sdc.checks.base import Check
from megatron_sdc.checks.optimizer import OptimizerCheck
from megatron_sdc.state.update_stats import Place
from megatron_sdc.verdict import state_rules, vote_rules
from megatron_sdc.verdict.suspects import Suspects
from megatron_sdc.verdict.types import Resolution

_OTHER_FORMULA = (
    "The optimizer steadily writes other masters than its formula gives. "
    "The update check no longer compares the two"
)


class ResidualAttribution:
    """Tells a fault in the optimizer's kernel from another formula. All ranks make each call together."""

    def __init__(self, check: Check) -> None:
        self._check = check
        self._context = check.context
        self._stats = check.context.rollback.update_stats
        self.is_on = True
        self._earlier: dict[int, Place] = {}
        """Each rank's worst residual in the previous attempt at this step."""

    def begin_step(self) -> None:
        self._earlier = {}

    def attribute(self, step: int) -> Resolution:
        """Returns an empty resolution if no residual is too large, or if the formula explains it."""
        check, context = self._check, self._context
        gathered = check.peers.world.gather(self._stats.worst_place())
        places: dict[int, Place] = {rank: (place[0], place[1]) for rank, place in gathered.items() if place}
        if not places:
            return Resolution()
        is_repeat = places == self._earlier
        is_widespread = check.peers.layout.are_most_of_a_stage(places) and (len(places) > 1 or is_repeat)
        if is_widespread and (self._earlier or not context.can_retry):
            self.is_on = False
            check.pending = None
            context.reporter.notice(step, check.name, f"{_OTHER_FORMULA}.")
            return Resolution()
        if is_repeat:
            check.pending = None
            return self._attribute_repeat(places, step)
        found = [
            attribution
            for rank, (name, _) in places.items()
            for attribution in vote_rules.attribute_one_off(
                check.name, Suspects((rank,), f"{name}.master"), "the optimizer's kernel"
            )
        ]
        is_first, self._earlier = not self._earlier, places
        context.find(OptimizerCheck).request_slice(places.get(check.peers.world.rank))
        if is_first and context.can_retry:
            check.pending = [replace(a, last_pass=check.last_pass("")) for a in found]
            return Resolution(retry=True)
        earlier, check.pending = check.pending or [], None
        return Resolution([*earlier, *found])

    def _attribute_repeat(self, places: dict[int, Place], step: int) -> Resolution:
        """Accepts another formula only if a peer has agreed with that very place, or the script has hooks."""
        check, name = self._check, next(iter(places.values()))[0]
        world, optimizer = check.peers.world, check.model.optimizer
        has_hooks = any(world.gather(optimizer.has_step_hooks()).values())
        own = places.get(world.rank)
        were_replayed = all(world.gather(not own or optimizer.is_elementwise(own[0])).values())
        if not (
            has_hooks or (were_replayed and self._context.find(OptimizerCheck).last_passed_slice == step)
        ):
            return Resolution(
                [state_rules.attribute_update_residual(check.name, Suspects(tuple(places), f"{name}.master"))]
            )
        self._stats.excuse_residuals()
        self._context.reporter.notice(
            step, check.name, f"{_OTHER_FORMULA} in the tensors that differ, such as {name}."
        )
        return Resolution()

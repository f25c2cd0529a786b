"""The callbacks that a config asks for, whatever the trainer: the fault injector and the protection."""

from collections.abc import Callable
from dataclasses import dataclass

from megatron_sdc.config import SDCConfig
from megatron_sdc.mcore.hooks import sdc_folder
from megatron_sdc.mcore.trainers.base import Trainer


@dataclass(frozen=True)
class RunCallbacks[Protection]:
    """The callbacks of one run. Each has a method for those of Megatron's events that it needs."""

    in_order: list[object]
    protection: Protection | None
    """The last of them if the checks are enabled, and otherwise None."""

    def trigger(self, event: str, context: object = None) -> None:
        """Calls each callback that has a method for the event. All ranks call it together."""
        for callback in self.in_order:
            if method := getattr(callback, event, None):
                method(context)


def make_callbacks[Protection](
    config: SDCConfig, trainer: Trainer, make_protection: Callable[[], Protection]
) -> RunCallbacks[Protection]:
    """Returns the injector if there are faults to inject, and then the protection if it is enabled.

    Every entry point calls this once for each run. Raises SDCError if the injector's folder cannot be found.
    """
    in_order: list[object] = []
    if config.inject:
        from megatron_sdc.lab.faults.callback import InjectionCallback

        folder = sdc_folder(config, trainer.storage.settings.save if trainer.storage else None)
        in_order.append(InjectionCallback(config.inject, folder, trainer.steps_done))
    protection = None
    if config.enabled:
        protection = make_protection()
        in_order.append(protection)
    return RunCallbacks(in_order, protection)

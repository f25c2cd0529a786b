"""What a rank tells the `ft_launcher` of NVIDIA's Resiliency Extension. Without one, nothing here acts."""

import os
from typing import Any

from megatron_sdc.core.reporter import say
from megatron_sdc.mcore.trainers.base import Trainer

SECTION = "sdc"
"""The timeout section of an incident: the attribution, the recompute and the rescue."""


class FTLauncher:
    def __init__(self, trainer: Trainer, rank: int) -> None:
        self._trainer = trainer
        self._rank = rank
        self._open: set[str] = set()
        self._suspended: list[str] | None = None
        """The trainer's sections that are to be opened again after ours, while that is open."""
        self._client: Any = None

    def watch_sections(self) -> str:
        """Begins to note which sections the trainer opens. Returns a notice, or an empty string."""
        if not (client := self._trainer.monitor_client()):
            return ""
        self._client, start, end = client, client.start_section, client.end_section

        def start_section(section: str) -> None:
            self._open.add(section)
            start(section)

        def end_section(section: str) -> None:
            self._open.discard(section)
            end(section)

        client.start_section, client.end_section = start_section, end_section
        if SECTION in client.cfg.rank_section_timeouts:
            return ""
        return (
            f"--ft-rank-section-timeouts has no section {SECTION!r}, so ft_launcher may take an incident for "
            "a hang. Give it the time of 120 steps and a save."
        )

    def begin_incident(self) -> None:
        """Opens our section in place of the trainer's, since the timeouts of all open ones would run."""
        if self._client and self._suspended is None:
            self._suspended = sorted(self._open)
            self._client.start_section(SECTION)
            for section in self._suspended:
                self._client.end_section(section)

    def end_incident(self) -> None:
        if self._suspended is not None:
            for section in self._suspended:
                self._client.start_section(section)
            self._client.end_section(SECTION)
            self._suspended = None

    def before_exit(self, reason: str, *, is_at_fault: bool, is_curable: bool) -> None:
        """Asks to exclude this rank's node, or not to restart.

        Each rank calls it before any exits, since the launcher then kills the others.
        """
        if not os.environ.get("FT_LAUNCHER_IPC_SOCKET") or (is_curable and not is_at_fault):
            return
        action, what = "ExcludeThisNode", "to exclude its node"
        if not is_curable:
            action, what = "ShutdownWorkload", "not to restart"
        try:
            self._request(action, f"megatron_sdc: {reason}")
        except Exception as error:
            # The stop itself, with its verdict and rescue, matters more.
            say(f"rank {self._rank} could not ask ft_launcher {what}: {type(error).__name__}: {error}")
        else:
            if is_at_fault or self._rank == 0:
                say(f"rank {self._rank} has asked ft_launcher {what}")

    def _request(self, action: str, reason: str) -> None:
        from nvidia_resiliency_ext import fault_tolerance as nvrx

        request = nvrx.WorkloadControlRequest(nvrx.WorkloadAction[action], reason)
        if client := self._trainer.monitor_client():
            client.send_workload_control_request(request)
            return
        # Megatron has no client without --enable-ft-package.
        client = nvrx.RankMonitorClient()
        client.init_workload_monitoring()
        try:
            client.send_workload_control_request(request)
        finally:
            client.shutdown_workload_monitoring()

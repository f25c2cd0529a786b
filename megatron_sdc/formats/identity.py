"""The names by which a person or a scheduler knows a rank's node and device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Identity:
    node: str
    device: str
    kind: str
    """Devices of different kinds may round differently while both are healthy."""

    @property
    def place(self) -> str:
        """A GPU is the same under any node's name."""
        return self.device if self.device.startswith("GPU-") else f"{self.node}/{self.device}"

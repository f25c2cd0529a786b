"""The names by which a person or a scheduler knows a rank's node and device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Identity:
    node: str
    device: str
    kind: str
    """The device's model. Devices of different kinds may round differently while both are healthy."""

    @property
    def place(self) -> str:
        """Returns a name that is unique in the cluster. A GPU keeps its UUID under any node's name."""
        return self.device if self.device.startswith("GPU-") else f"{self.node}/{self.device}"

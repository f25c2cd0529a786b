"""What Python 3.10 lacks, for the modules that the supervisor imports on a cluster's stock Python.

pyproject.toml lists those modules for ruff.
"""

import enum
import sys
from datetime import timezone

__all__ = ["UTC", "StrEnum"]

UTC = timezone.utc

if sys.version_info >= (3, 11):
    from enum import StrEnum
else:

    class StrEnum(str, enum.Enum):
        __str__ = str.__str__

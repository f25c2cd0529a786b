"""What the tests share. `scripts/` holds the programs that they start, and what those import."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = Path(__file__).resolve().with_name("scripts")

"""The text of the docs, and their blocks of code."""

import re
import textwrap

from helpers import ROOT

DOCS = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def page(name):
    return DOCS[ROOT / "docs" / name]


def blocks(text, language, after=""):
    return [textwrap.dedent(code) for code in re.findall(rf"{after}```{language}\n(.*?) *```", text, re.S)]

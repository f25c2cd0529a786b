"""The docs' commands parse, and what they name exists."""

import re
import shlex
import subprocess
import sys

from helpers import ROOT
from helpers.docs import DOCS, blocks, page
from megatron_sdc import SDCConfig, cli
from megatron_sdc.config import flag_of
from megatron_sdc.lab.faults.spec import MODES, parse_fault
from megatron_sdc.ops.unpack import FOLDERS
from megatron_sdc.verdict.types import Verdict


def commands():
    for text in DOCS.values():
        for block in blocks(text, "bash"):
            yield from filter(
                None,
                (
                    shlex.split(line, comments=True)
                    for line in re.findall(r'(?:"[^"]*"|.)+', block.replace("\\\n", " "))
                ),
            )


def test_our_commands_parse():
    parsed = set()
    for words in commands():
        for place, word in enumerate(words):
            if word == "megatron-sdc" or words[max(place - 1, 0) : place + 1] == ["-m", "megatron_sdc"]:
                own = [word for word in words[place + 1 :] if word not in ("...", "&")]
                cli.parse(own)
                parsed.add(own[0])
    assert parsed >= {"run", "patch", "doctor", "campaign", "bench", "report", "supervise", "controller"}


def test_flags_and_files_in_commands_exist():
    flags = {flag_of(name) for name in SDCConfig.__dataclass_fields__}
    assert {flag for text in DOCS.values() for flag in re.findall(r"--sdc[a-z-]*", text)} == flags
    pattern = rf"\b(?:{'|'.join((*FOLDERS, 'scripts'))})/[\w.-]+"
    named = {path for words in commands() for path in re.findall(pattern, " ".join(words))}
    assert len(named) > 5
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_python_blocks_compile():
    assert [
        compile(block, path.name, "exec") for path, text in DOCS.items() for block in blocks(text, "python")
    ]


def test_what_the_examples_import_from_us_exists():
    lines = re.findall(r"^from megatron_sdc\b.*", "\n".join(DOCS.values()), re.MULTILINE)
    assert lines
    exec("\n".join(lines), {})


def test_the_table_of_flags_is_up_to_date():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts" / "flags", "--check"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_each_verdict_has_a_section():
    assert {verdict.value for verdict in Verdict} <= set(re.findall(r"^## (\w+)$", page("on-call.md"), re.M))


def test_injection_examples_parse():
    examples = re.findall(r"^--sdc-inject (\S+)", page("experiments.md"), re.M)
    assert {parse_fault(example).mode for example in examples} == set(MODES)


def anchors(text):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall(r"^#+ (.*)", text, re.M)
    }


def test_links_lead_somewhere():
    broken = []
    changelog = ROOT / "CHANGELOG.md"
    for doc, text in (DOCS | {changelog: changelog.read_text()}).items():
        for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
            target = (doc.parent / file).resolve() if file else doc
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append(f"{doc.name}: {file}#{anchor}")
    assert broken == []


def test_the_pages_that_other_files_name_exist():
    named = {
        name
        for folder in ("megatron_sdc", *FOLDERS)
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".sh", ".sbatch", ".toml", ".yaml")
        for name in re.findall(r"docs/[\w-]+\.md", path.read_text())
    }
    assert named
    assert [name for name in sorted(named) if ROOT / name not in DOCS] == []


def test_the_table_of_links_names_tests_that_exist():
    table = page("how-it-works.md").partition("## The links of a step")[2].partition("\n## ")[0]
    rows = [row for row in table.splitlines() if row.startswith("| ")][1:]
    defined = "".join(path.read_text() for path in (ROOT / "tests").glob("*/test_*.py"))
    assert len(rows) > 12
    assert [row for row in rows if f"def {row.split('`')[-2]}(" not in defined] == []


def test_there_are_at_most_ten_pages():
    assert len(list((ROOT / "docs").rglob("*.md"))) <= 10


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\) \|", DOCS[ROOT / "README.md"], re.M)
    assert sorted(listed) == sorted(path.name for path in DOCS if path.parent == ROOT / "docs")

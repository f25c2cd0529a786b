"""`megatron-sdc report`, with its pages opened in Chromium."""

import json
import math
import os
import shutil
from unittest import mock

import pytest

from helpers.jobs import PLAIN, protect
from helpers.outside import give_up, require
from helpers.report_cases import (
    NAMES,
    event,
    fault_free,
    faulty,
    incident,
    large_run,
    random_runs,
    report,
    rows,
    start,
    study,
    write_campaign,
    write_events,
)

require("playwright", "matplotlib", "jinja2")

import matplotlib
from playwright.sync_api import sync_playwright

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
QUIET += " --disable-component-update --disable-sync"
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        give_up("needs chromium on the PATH")
    is_root = os.geteuid() == 0
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=QUIET.split(), chromium_sandbox=not is_root
        )


@pytest.fixture
def show(browser):
    """Writes a folder's report, and opens it on a phone. Checks what must hold for every page."""
    context = browser.new_context(viewport=PHONE, offline=True)

    def opened(folder, *flags):
        path, page, requests, complaints = report(folder, *flags), context.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        assert (requests, complaints) == ([path.as_uri()], [])
        assert page.locator("script, b, svg:not([role=img][aria-label])").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        return page

    yield opened
    context.close()


def facts(page):
    return dict(zip(*(page.locator(f"#now {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))


def standings(page):
    cells = page.eval_on_selector_all(".map li", "cells => cells.map(cell => [cell.title, cell.className])")
    return {title.rpartition(": ")[0]: standing for title, standing in cells}


def labels(page, section):
    return page.locator(f"{section} svg:visible text").all_text_contents()


def test_a_real_job_that_is_stopped_and_then_restarted(train, tmp_path, show):
    flags, saved = f"{PLAIN} {protect(2)} --save saved --load saved --save-interval 2", tmp_path / "saved"
    faults = ["rank=1,layer=0,phase=forward,step=2,mode=once,pattern=nan"]
    faults += ["rank=2,layer=0,phase=weight_grad,step=7,mode=permanent,pattern=bits:0x1"]
    job = train(flags, steps=12, faults=faults)
    job.assert_exit(86)
    page = show(saved)
    assert page.inner_text("h1") == "Stopped by a verdict"
    assert (
        facts(page)["What to do"]
        == "take node2 out of service, then resume from a checkpoint of step 5 or earlier"
    )
    assert f"{facts(page)['What to do']}\n" in job.logs[0]
    assert facts(page)["Newest safe checkpoint"] == f"step 4, {saved / 'iter_0000004'}"
    assert standings(page) == {"node0": "healthy", "node1": "struck", "node2": "faulty"}
    drawn = {"transient", "hardware", "in doubt", "safe checkpoint", "suspect checkpoint"}
    assert drawn < set(labels(page, "#timeline"))
    table = rows(saved / "sdc" / "report" / "incidents.csv")
    found = [(row["step"], row["verdict"], row["nodes"], row["suspect_from"]) for row in table]
    assert found == [("2", "transient", "node1", ""), ("10", "hardware", "node2", "6")]

    train(f"{flags} --global-batch-size 12", steps=6, ranks=2).assert_exit(0)
    page = show(saved / "sdc")
    assert page.inner_text("h1") == "Finished"
    assert facts(page)["What to do"].startswith("nothing now")
    assert facts(page)["Newest safe checkpoint"].startswith("step 6,")
    assert standings(page)["node2"] == "faulty left"
    assert "launch 2" in labels(page, "#timeline")

    moved = shutil.move(saved / "sdc", tmp_path / "elsewhere")
    assert facts(show(moved))["Newest safe checkpoint"].startswith("none found")
    assert facts(show(moved, "--checkpoints", saved))["Newest safe checkpoint"].startswith("step 6,")


def test_names_in_a_run_stay_text(tmp_path, show):
    events = [start(NAMES, blind_spots=NAMES), event("notice", 1, text=NAMES[0])]
    events += [incident(2, "transient", name, tensor=name, check=name) for name in NAMES]
    events += [incident(3, NAMES[1], "a\u202eb\0\ud800"), incident(4, "hardware", NAMES[0])]
    folder = write_events(tmp_path / NAMES[0], events, strikes={f"GPU-{NAMES[2]}": 2, NAMES[3]: 1})
    page = show(folder)
    assert set(standings(page)) == {*NAMES, r"a\u202eb\x00\ud800"}
    assert facts(page)["What to do"].startswith(f"take {NAMES[0]} out of service")
    assert page.title().endswith(NAMES[0])
    assert page.locator("#nodes tr", has_text=NAMES[2]).locator("td").nth(2).inner_text() == "2"
    assert f"whose node no event names: {NAMES[3]}." in page.inner_text("#nodes")
    written = [row["nodes"] for row in rows(folder / "report" / "incidents.csv")]
    assert written[:6] == [*NAMES[:3], "'=1+1", *NAMES[4:]]


OBSERVED = incident(5, "hardware", "b", action="none")
ROUNDING = incident(5, "inconclusive", "b", action="none", protect_action="none")
LINK = incident(5, "transport", "b", nodes=[], ranks=[], links=[{"nodes": ["a", "b"]}])


@pytest.mark.parametrize(
    ("events", "advice", "standing"),
    [
        ([], "nothing", "healthy"),
        ([OBSERVED, incident(6, "transient", "a")], "take b out of service, then", "faulty"),
        (
            [incident(5, "hardware", "b"), start(["a", "b"], run="next")],
            "take b out of service, unless",
            "faulty",
        ),
        ([incident(5, "inconclusive", "b")], "drain nothing yet; diagnose", "candidate"),
        ([ROUNDING], "drain nothing; in the daytime", "healthy"),
        ([LINK], "nothing, unless", "link"),
        ([incident(5, "of a later release", "b")], "read the incident", "struck"),
    ],
    ids=["no incident", "observed", "used again", "inconclusive", "rounding", "link", "unknown"],
)
def test_the_page_says_what_to_do(tmp_path, show, events, advice, standing):
    page = show(write_events(tmp_path, [start(["a", "b"]), *events]))
    assert facts(page)["What to do"].startswith(advice)
    assert standings(page)["b"] == standing


def test_an_empty_run_has_an_unknown_state(tmp_path, show):
    (tmp_path / "events.jsonl").touch()
    page = show(tmp_path)
    assert (page.inner_text("h1"), facts(page)["Verdict"]) == ("State unknown", "no incident")
    assert rows(tmp_path / "report" / "incidents.csv") == []


def test_old_odd_and_torn_events(tmp_path, show):
    odd = incident(3, "transient", "a", ranks="x", evidence=[1], suspect_from=10**400, time=None)
    events = [event("start", 1), odd, incident(math.nan, "hardware", "b"), event("summary", 9, stopped=False)]
    lines = "".join(f"{json.dumps(item)}\n" for item in events)
    (tmp_path / "events.jsonl").write_text(lines + json.dumps(incident(4, "hardware", "c"))[:-9])
    page = show(tmp_path)
    assert (page.inner_text("h1"), standings(page)) == ("Finished", {"a": "struck"})
    assert "do not list its nodes" in page.inner_text("#nodes")
    assert "1 event(s) have another schema or no valid step" in page.inner_text("#now")


def test_a_verdict_whose_event_was_lost(tmp_path, show):
    write_events(tmp_path, [start(["a", "b"])])
    (tmp_path / "verdict.json").write_text(json.dumps(incident(5, "hardware", "b") | {"kind": "verdict"}))
    page = show(tmp_path)
    assert (page.inner_text("h1"), standings(page)["b"]) == ("Stopped by a verdict", "faulty")


def test_a_large_run_gives_a_small_page_and_a_whole_table(tmp_path, show):
    page = show(large_run(tmp_path))
    assert len(standings(page)) == 2048 + 19
    assert "The newest 200 of 5020" in page.inner_text("#incidents")
    assert (tmp_path / "report" / "report.html").stat().st_size < 500_000
    assert len(rows(tmp_path / "report" / "incidents.csv")) == 5020


def test_beyond_the_limit_on_events_the_nodes_are_still_known(tmp_path, show):
    write_events(tmp_path, [start(["a", "b"]), *(incident(step, "transient", "a") for step in range(1, 9))])
    with mock.patch("megatron_sdc.ops.html.run_history.MOST_EVENTS", 3):
        page = show(tmp_path)
    assert facts(page)["Problem"].startswith("Only the newest 3 events")
    assert standings(page) == {"a": "struck", "b": "healthy"}
    assert [row["step"] for row in rows(tmp_path / "report" / "incidents.csv")] == ["6", "7", "8"]


def test_a_campaign_with_odd_names_and_numbers(tmp_path, show, capsys):
    protections = ["none", *NAMES]
    runs = list(random_runs(12, protections, NAMES, steps=8))
    write_campaign(tmp_path, study(protections, len(runs), name=NAMES[0]), runs)
    with matplotlib.rc_context({"text.usetex": True}):
        page = show(tmp_path)
    assert page.inner_text("h1") == NAMES[0]
    assert page.locator("#unfinished").count() == 0
    assert page.locator("#headline thead th").all_inner_texts()[1:] == protections
    assert {*NAMES, *(f"{name} (12)" for name in NAMES)} < set(labels(page, "#detection"))
    assert {f"{name} (2)" for name in NAMES} < set(labels(page, "#outcomes"))
    assert page.locator("#curves svg").count() == 6 * 5

    found = [sum(run.detected for run in runs if run.protection == name) for name in protections]
    cells = page.locator("#headline tbody tr").nth(1).locator("td small:first-of-type").all_inner_texts()
    assert cells == [f"{hits}/12;" for hits in found]
    assert page.locator("#missed tbody tr").count() == 6 * 12 - sum(found)
    assert [int(row["detected_hits"]) for row in rows(tmp_path / "report" / "summary.csv")] == found
    printed = capsys.readouterr().out.splitlines()
    assert r"| \$\\nosuch{\$ | {{ 7 \* 7 }} | =1+1 | a\|b\* |" in printed[0]
    assert printed[3].startswith("| Detected | 0% (0/12; 0% to 24.2%) |")

    table = rows(tmp_path / "report" / "runs.csv")
    assert sorted(row["id"] for row in table) == sorted(run.id for run in runs)
    assert {row["loss_gap"] for row in table} == {"nan", "inf", "-inf", "", "1.7e+308", "900.0"}
    assert {row["fault_kernel"] for row in table} == {"", *NAMES[:3], "'=1+1", *NAMES[4:]}
    assert len(rows(tmp_path / "report" / "curves.csv")) == 8 * len(runs)


@pytest.mark.parametrize("ended", [0, 1, 2])
def test_an_unfinished_campaign_says_so(tmp_path, show, capsys, ended):
    runs = [fault_free("clean", "clean", "ours"), faulty(0, "ours", outcome="crash")][:ended]
    page = show(write_campaign(tmp_path, study(["none", "ours"], 9), runs))
    assert page.inner_text("#unfinished").startswith(f"Unfinished: {ended} of 9 runs")
    assert capsys.readouterr().out.startswith(f"Unfinished: {ended} of 9 runs")
    assert ("not measured" in labels(page, "#curves")) == (ended == 2)


def test_bits_are_shown_from_the_top_down(tmp_path, show):
    bits = [("mantissa", 2), ("exponent", 2), ("exponent", 10), ("sign", None), ("exponent", 2)]
    sites = [{"field": field, "bit": bit} for field, bit in bits]
    sites.append({"field": None, "pattern": "zero"})
    runs = [faulty(number, "none", site=site) for number, site in enumerate(sites)]
    page = show(write_campaign(tmp_path, study(["none"], len(runs)), runs))
    names = page.locator("figure", has_text="By bit, in bf16").locator("svg text").all_text_contents()
    assert names[3:] == ["sign (1)", "exponent 10 (1)", "exponent 2 (2)", "mantissa 2 (1)"]

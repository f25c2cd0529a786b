"""The loader that checks stored JSON against a dataclass."""

import json
import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any

import pytest

from megatron_sdc.formats.io import FieldError, Lenient, OneOf, parse, parse_leniently, to_json


class Stage(StrEnum):
    NEW = "new"
    OLD = "old"


@dataclass(frozen=True)
class Link:
    from_: int


@dataclass(frozen=True, kw_only=True)
class Record:
    step: int
    nodes: list[str]
    state: Annotated[str, OneOf(("on", "off"))]
    loss: float | None = None
    links: dict[int, Link] = field(default_factory=dict)
    stage: Stage = Stage.NEW
    time: datetime | None = None
    is_drill: Annotated[bool, Lenient()] = False
    settings: dict[str, Any] = field(default_factory=dict)


LEAST = {"step": 1, "nodes": ["n1"], "state": "on"}


def test_a_record_comes_back_as_it_was_written():
    time = datetime(2026, 1, 2, tzinfo=UTC)
    record = Record(**LEAST, loss=0.5, links={3: Link(4)}, stage=Stage.OLD, time=time, settings={"a": [None]})
    stored = json.loads(json.dumps(to_json(record)))
    assert (stored["links"], stored["time"]) == ({"3": {"from": 4}}, "2026-01-02T00:00:00+00:00")
    found = parse(Record, stored | {"of a later release": 1}, "a.json", require_all=True)
    assert found == record
    assert found.stage is Stage.OLD


@pytest.mark.parametrize(("stored", "loss"), [(2, 2.0), ("-inf", -math.inf), (math.inf, math.inf)])
def test_a_float_may_be_whole_or_not_finite(stored, loss):
    found = parse(Record, LEAST | {"loss": stored}, "a.json").loss
    assert (found, type(found)) == (loss, float)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("step", value) for value in (True, 1.0, "1", None, [])),
        *(("nodes", value) for value in ("n1", [1], [None], {"n1": 1})),
        *(("state", value) for value in ("maybe", ["on"])),
        *(("loss", value) for value in ("1.5", True, 10**400, [])),
        *(("links", value) for value in ([], {"x": {"from": 1}}, {"1": 1})),
        *(("stage", value) for value in ("done", None, [], {})),
        *(("time", value) for value in ("noon", "2026-01-02T00:00:00", 5)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_invalid_value_is_named_with_its_file_or_else_costs_only_itself(key, value):
    with pytest.raises(FieldError, match=f"^a.json has no valid '{key}'$"):
        parse(Record, LEAST | {key: value}, "a.json")
    empty = {"step": 0, "nodes": [], "state": ""}
    expected = LEAST | ({key: empty[key]} if key in empty else {})
    assert parse_leniently(Record, LEAST | {key: value}) == Record(**expected)


def test_a_nested_field_is_named_by_its_path():
    with pytest.raises(FieldError, match=r"no valid 'links\.from'"):
        parse(Record, LEAST | {"links": {"1": {}}}, "a.json")


def test_only_a_field_with_a_default_may_be_missing():
    assert parse(Record, LEAST, "a.json") == Record(**LEAST)
    with pytest.raises(FieldError, match="'loss'"):
        parse(Record, LEAST, "a.json", require_all=True)
    with pytest.raises(FieldError, match="'nodes'"):
        parse(Record, {"step": 1}, "a.json")
    assert parse_leniently(Record, {}) == Record(step=0, nodes=[], state="")


def test_a_lenient_field_does_not_cost_the_record():
    assert parse(Record, LEAST | {"is_drill": "yes"}, "a.json").is_drill is False

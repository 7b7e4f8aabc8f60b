"""An attribute is sent only where it cannot blind the namespace."""

import pytest

from proxy.duckbrain.reads import Columns, Inventory
from proxy.duckbrain.replies import Record

UUID = "39ff207a-0fe8-452f-86cc-2e1b1d3d3e8d"
IN_USE = {"n": 1, "run": UUID, "unset": None, "deep": {"a": [1]}}


def columns(records, *, is_november=False):
    live = {"/old": [Record("1", "/old", {})], "/k": [Record("2", "/k", {"attributes": IN_USE})]}
    return Columns(Inventory(is_november=is_november, live=live, count=records))


@pytest.mark.parametrize(
    ("attributes", "small", "large", "november"),
    [
        ({"n": 2}, True, True, True),
        ({"deep": {"a": [2, 3]}}, True, True, True),
        ({"new": 1}, True, False, True),
        ({"n": "two"}, True, False, True),
        ({"run": "prose"}, True, False, True),
        ({"unset": "text"}, True, False, True),
        ({"deep": {"b": 1}}, True, False, True),
        ({"N": 1}, False, False, True),
        ({"deep": {"A": [1]}}, False, False, True),
        ({"day": "2026-08-07"}, False, False, True),
        ({"both": {"x": 1, "X": 2}}, False, False, False),
        ({"n": 2**63}, False, False, False),
        ({"half": "\ud83d"}, False, False, False),
    ],
)
def test_what_is_safe_depends_on_size_generation_and_use(attributes, small, large, november):
    namespaces = (columns(29), columns(30), columns(30, is_november=True))

    assert [each.admit(attributes)[0] == attributes for each in namespaces] == [small, large, november]


def test_earlier_backfills_count_towards_the_size_and_the_names_in_use():
    namespace = columns(29)

    assert namespace.admit({"first": 1, "FIRST": 2})[0] == {"first": 1}
    assert namespace.admit({"first": 1, "second": 2})[0] == {"first": 1}

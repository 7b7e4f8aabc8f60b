"""Records that November has compacted."""

import json

import pytest

from proxy.duckbrain.files import StoreError, compacted
from tests.behaviour.reconcile.helpers import narrate

COLUMNS = [
    "id",
    "key",
    "domain",
    "timestamp",
    "valid_from",
    "valid_until",
    "author",
    "action",
    "embedding_text",
    "attributes",
]


@pytest.fixture
def generation():
    return "november"


def compact(brain):
    """As November does: ten columns of text, and no tombstones. Gives the file and its records."""
    import pyarrow.parquet  # here, so that only the worker that runs these tests pays for it

    (chunk,) = (brain.root / "h3").glob("event/*/*.jsonl")
    records = [each for each in map(json.loads, chunk.read_text().splitlines()) if each["action"] == "add"]
    rows = [each | {"attributes": json.dumps(each["attributes"])} for each in records]
    table = pyarrow.Table.from_pylist(rows, pyarrow.schema((name, pyarrow.string()) for name in COLUMNS))
    pyarrow.parquet.write_table(table, chunk.with_name("data-1.parquet"), compression="zstd")
    chunk.unlink()
    return chunk.with_name("data-1.parquet"), records


async def test_each_row_is_the_line_that_it_was(brain):
    narrate(brain, *range(1, 300))
    path, records = compact(brain)

    assert list(compacted(path)) == [
        {name: each[name] for name in COLUMNS if name in each} for each in records
    ]

    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(StoreError, match=r"data-1\.parquet"):
        list(compacted(path))


async def test_a_compacted_tick_is_no_gap_and_no_duplicate(operator, brain, tmp_path):
    operator.ledger(1, 2, 3, 4)
    narrate(brain, 1, 2, 2)
    compact(brain)
    narrate(brain, 4)

    report = await operator.run("reconcile", "--apply", "--store", tmp_path)

    assert [each["status"] for each in report["ticks"]] == ["store_only", "store_only", "missing", "present"]
    assert (report["present_ticks"], [each["tick"] for each in report["backfilled"]]) == ([1, 2, 4], [3])
    assert report["verdict"] == "VERIFIED"

"""Reads the Parquet files into which November compacts a partition. Blocking code.

No read of DuckBrain's serves these records. Compaction drops tombstones and keeps the records that they
cancelled, so a row shows that a record was written, and not that it is still wanted.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import orjson

from proxy.duckbrain.jsonl import Row, StoreError, loads

# A record can have 100 KB.
_BATCH_ROWS = 256


def compacted(path: Path) -> Iterator[Row]:
    """Each row as a line of the store would have it. Raises `StoreError`."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise StoreError(f"cannot read the Parquet file {path} without duckbrain-proxy[parquet]") from None
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
                # Through JSON, so that an id or a time is text whatever type its column has.
                text = orjson.dumps(batch.to_pylist(), option=orjson.OPT_NAIVE_UTC | orjson.OPT_UTC_Z)
                yield from map(_as_line, orjson.loads(text))
    except (OSError, ValueError, TypeError, pyarrow.ArrowException) as error:
        raise StoreError(f"cannot read the Parquet file {path}: {error}") from None


def _as_line(row: Row) -> Row:
    line = {name: value for name, value in row.items() if value is not None}
    if isinstance(line.get("attributes"), str):
        with suppress(ValueError):
            line["attributes"] = loads(line["attributes"])
    return line

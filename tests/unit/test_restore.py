"""Adding lines to DuckBrain's files."""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from proxy.duckbrain.damage import examine
from proxy.duckbrain.files import StoreError
from proxy.duckbrain.inference import SAMPLED_ROWS
from proxy.recovery.restore import is_writable
from proxy.recovery.store import Addition, add
from tests.behaviour.recovery.stores import (
    AUGUST,
    contents,
    id_of,
    killed_at,
    lay_out,
    line,
    one_line_files,
    served,
    tombstone,
)

CURRENT = f"{AUGUST}/current.jsonl"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "duckbrain" / "namespaces" / "h3"


def addition(number, attributes=None, partition=AUGUST, then=b""):
    return Addition(id_of(number), partition, line(number, attributes) + then)


def chunks(folder):
    return {name: data for name, data in contents(folder).items() if name.endswith(".jsonl")}


SOME = [addition(1), addition(2, then=tombstone(2)), addition(3, partition="config/2026-07")]


@pytest.mark.parametrize("has_columns", [True, False])
def test_a_store_that_is_gone_is_made_anew(folder, has_columns):
    assert is_writable(folder)
    assert add(folder, iter(SOME), has_columns=has_columns) == {}

    assert served(folder, has_columns=has_columns) == [1, 3]
    assert sorted(chunks(folder).values()) == sorted([line(1) + line(2) + tombstone(2), line(3)])
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["partitions"] == ["event/2026-08/", "config/2026-07/"]


def test_with_nothing_to_add_no_namespace_is_made(folder):
    assert add(folder, [], has_columns=True) == {}
    assert not folder.parent.exists()


def test_it_only_adds_and_lists_what_was_unlisted(folder):
    files = {CURRENT: line(7), "person/2026-01/current.jsonl": line(8)}
    lay_out(folder, files | {"manifest.json": b'{"partitions": ["event/2026-08"], "more": 1}'})

    add(folder, SOME, has_columns=True)

    assert files.items() <= contents(folder).items()
    assert served(folder) == [1, 3, 7, 8]
    assert json.loads((folder / "manifest.json").read_text())["more"] == 1


def test_runs_at_once_and_afterwards_add_each_line_once(folder):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: add(folder, SOME, has_columns=True), range(4))) == [{}] * 4
    before = contents(folder)
    add(folder, SOME, has_columns=True)

    assert contents(folder) == before
    assert sum(data.count(b"\n") for data in chunks(folder).values()) == 4


def test_after_a_kill_at_any_step_a_second_run_leaves_the_same_files(folder, tmp_path):
    add(folder, SOME, has_columns=True)
    for step in itertools.count():
        other = tmp_path / str(step) / "h3"
        with killed_at(step) as struck:
            add(other, SOME, has_columns=True)
        assert set(served(other)) <= {1, 3}
        add(other, SOME, has_columns=True)

        assert (chunks(other), served(other)) == (chunks(folder), [1, 3])
        assert contents(other).keys() == contents(folder).keys()
        if not struck:
            break
    assert step > 10


@pytest.mark.parametrize(("left", "expected"), [(b"", [1, 2]), (line(1) + tombstone(1), [2])])
def test_a_file_of_ours_that_was_cut_or_appended_to_is_not_replaced(folder, left, expected):
    add(folder, [addition(1), addition(2)], has_columns=True)
    (name,) = chunks(folder)
    (folder / name).write_bytes(left)

    add(folder, [addition(1), addition(2)], has_columns=True)

    assert ((folder / name).read_bytes(), served(folder)) == (left, expected)


def test_a_partition_that_duckbrain_drops_from_the_manifest_meanwhile_is_listed_again(folder):
    lay_out(folder, {CURRENT: line(7)})

    def overwrite(said):
        if "writing" in said:
            lay_out(folder, {CURRENT: line(7), "person/2026-08/current.jsonl": line(8)})

    add(folder, SOME, has_columns=True, progress=overwrite)

    assert served(folder) == [1, 3, 7, 8]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_new_files_and_folders_take_after_those_around_them(folder):
    lay_out(folder, {CURRENT: line(7)})
    for path in (folder, *folder.rglob("*")):
        os.chown(path, 1234, 5678)
        path.chmod(0o750 if path.is_dir() else 0o640)

    add(folder, SOME, has_columns=True)

    found = {(path.stat().st_uid, path.stat().st_gid, path.stat().st_mode) for path in folder.rglob("*")}
    assert found == {(1234, 5678, 0o40750), (1234, 5678, 0o100640)}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_it_makes_no_file_that_duckbrain_could_not_append_to(folder, monkeypatch):
    lay_out(folder, {CURRENT: line(7)})
    for path in (folder, *folder.rglob("*")):
        os.chown(path, 1234, 5678)
    before = contents(folder)
    monkeypatch.setattr(os, "geteuid", lambda: 999)

    assert not is_writable(folder)
    with pytest.raises(StoreError, match="belongs to user 1234"):
        add(folder, SOME, has_columns=True)
    assert contents(folder) == before


def test_a_file_in_the_way_is_an_error_that_names_it(folder):
    lay_out(folder, {"config": b"", "manifest.json": b'{"partitions": []}'})

    assert not is_writable(folder / "config" / "below")
    with pytest.raises(StoreError, match="config: Not a directory"):
        add(folder, SOME, has_columns=True)


@pytest.mark.parametrize(
    ("harmful", "why"),
    [
        (addition(2, {"Tick": 2}), "differs only in case"),
        (addition(2, {"tick": 2**63}), "2^63"),
        (addition(2, {"tick": 2, "note": "\ud83d"}), "lone surrogate"),
        (addition(2, then=tombstone(2, {"Tick": 2})), "differs only in case"),
        (addition(2, then=tombstone(2)[:-9] + b"\n"), "is torn"),
        (addition(2, partition="event/../../other"), "not the name of a partition"),
    ],
)
def test_only_the_memory_that_would_do_harm_is_withheld(folder, harmful, why):
    lay_out(folder, {CURRENT: line(7)})

    withheld = add(folder, [addition(1), harmful, addition(3, {"tick": 3, "new": 1})], has_columns=True)

    assert list(withheld) == [id_of(2)]
    assert why in withheld[id_of(2)]
    assert served(folder) == [1, 3, 7]


def test_november_takes_what_august_could_not(folder):
    assert add(folder, [addition(1), addition(2, {"Tick": 2**63})], has_columns=False) == {}


def test_a_new_name_is_put_into_the_sample(folder):
    lay_out(folder, one_line_files(range(10, 50)))

    assert add(folder, [addition(1, {"new": 1})], has_columns=True) == {}
    assert len(served(folder)) == 41


def test_a_file_that_is_needed_is_not_pushed_out_of_the_sample(folder):
    lay_out(folder, one_line_files(range(10, 41)) | {CURRENT: line(7, {"only_here": 1})})

    withheld = add(folder, [addition(1), addition(2, {"new": 1}), addition(3)], has_columns=True)

    assert list(withheld) == [id_of(2)]
    assert served(folder) == [1, 3, 7, *range(10, 41)]


def test_lost_lines_that_the_others_depend_on_cure_the_namespace(folder):
    lay_out(folder, one_line_files(range(10, 50)) | {CURRENT: line(7, {"late": 1})})
    assert served(folder) == []

    withheld = add(
        folder, [addition(1), addition(2, {"Tick": 1}), addition(3, {"late": 1})], has_columns=True
    )

    assert (list(withheld), len(served(folder))) == ([id_of(2)], 43)


def test_of_many_partitions_those_with_a_new_name_are_listed_first(folder):
    additions = [addition(n, {"last": 1} if n == 39 else None, f"event/{1990 + n}-01") for n in range(40)]

    assert add(folder, additions, has_columns=True) == {}
    assert len(served(folder)) == 40


def test_a_name_first_used_after_the_sampled_rows_is_moved_among_them(folder, tmp_path):
    rows = [b'{"id":"%d"}\n' % number for number in range(SAMPLED_ROWS)] + [b'{"id":"x","late":1}\n']
    lay_out(tmp_path / "as_given", {CURRENT: b"".join(rows)})

    assert add(folder, (Addition(str(row), AUGUST, row) for row in rows), has_columns=True) == {}

    assert list(examine(tmp_path / "as_given", has_columns=True).totals) == ["late_name"]
    assert examine(folder, has_columns=True).totals == {}


@pytest.mark.parametrize(
    "files",
    [
        {CURRENT: line(7)[:-9]},
        {CURRENT: line(7), "manifest.json": b'{"parti'},
        {CURRENT: line(7) + line(8, {"Tick": 1})},
    ],
)
def test_nothing_is_added_to_a_namespace_that_stays_unreadable(folder, files):
    lay_out(folder, files)
    before = contents(folder)

    with pytest.raises(StoreError, match="Stop DuckBrain, and `duckbrain-proxy recover --apply` repairs it"):
        add(folder, SOME, has_columns=True)
    assert contents(folder) == before

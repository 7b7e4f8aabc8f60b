"""The reader of DuckBrain's files."""

import json

import pytest

from proxy.duckbrain.files import StoreError, root_of
from proxy.duckbrain.index import read_store
from proxy.testing import Brain


def line(record_id, key="/k", at="2026-08-01T10:00:00.000Z", **more):
    return json.dumps({"id": record_id, "key": key, "timestamp": at, "embedding_text": "text", **more}) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(files):
        for name, text in files.items():
            path = tmp_path / "namespaces" / "h3" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return read_store(root_of(tmp_path) / "h3")

    return read


def ids(stored):
    return {key: [record.id for record in records] for key, records in stored.live.items()}


@pytest.mark.parametrize("generation", ["august", "november"])
def test_it_finds_every_record_past_the_rollover(tmp_path, generation):
    brain = Brain(tmp_path / "namespaces", generation=generation)
    records = [brain.seed("h3", f"/tick/{tick}", "text") for tick in range(1100)]

    assert ids(read_store(root_of(tmp_path) / "h3")) == {record["key"]: [record["id"]] for record in records}
    assert len(read_store(root_of(tmp_path / "namespaces") / "h3").live) == 1100
    assert read_store(root_of(tmp_path) / "h4") is None


def test_the_newest_line_of_an_id_wins_whatever_its_file_or_time_format(read):
    stored = read(
        {
            "event/0001.jsonl": line("a", "/unknown", "2026-08-01T06:00:00.676525-05:00", action="tombstone")
            + line("b", "/b", "2026-08-01T12:00:00+05:00", action="tombstone")
            + line("c", "/c", action="tombstone")
            + line("d", "/d"),
            "event/current.jsonl": line("a", "/a")
            + line("b", "/b")
            + line("c", "/c")
            + "\n"
            + line("d", "/d"),
        }
    )

    assert (ids(stored), stored.deleted, stored.torn) == (
        {"/b": ["b"], "/d": ["d"]},
        {"a": "/a", "c": "/c"},
        [],
    )


def test_only_memories_are_read(read, tmp_path):
    others = ("_audit/a.jsonl", "tables/t/a.jsonl", ".git/a.jsonl", "event/a.tmp.jsonl", "event/a.json")
    read({"any/where.jsonl": '{"payload": {"key": "/p", "embedding_text": "text"}}'})
    (tmp_path / "namespaces/h3/any/loop").symlink_to("..")
    stored = read(dict.fromkeys(others, line("x")))

    assert (ids(stored), stored.live["/p"][0].fields["content"]) == ({"/p": [""]}, "text")


def test_a_torn_line_is_named_and_the_record_glued_to_it_found(read):
    stored = read({"event/current.jsonl": line("a") + '{"id":"66db' + line("b", "/b") + '{"id":"c"}\n'})

    assert ids(stored) == {"/k": ["a"], "/b": ["b"]}
    assert [(name, flaw.line) for name, flaw in stored.torn] == [
        ("event/current.jsonl", 2),
        ("event/current.jsonl", 3),
    ]


def test_a_file_that_cannot_be_read_is_an_error_and_no_absence(read, monkeypatch):
    def refuse(path, *_, **__):
        raise PermissionError(13, "Permission denied", path)

    monkeypatch.setattr("proxy.duckbrain.index.open", refuse, raising=False)
    with pytest.raises(StoreError, match=r"a\.jsonl: Permission denied"):
        read({"a.jsonl": line("a")})

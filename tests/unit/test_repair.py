"""Repairing DuckBrain's files. The stand-in reads the result."""

import itertools
import json
import os
import random

import pytest

from proxy.duckbrain.damage import examine
from proxy.duckbrain.files import StoreError
from proxy.recovery.repair import RepairPlan, plan_repairs, repair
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
SAMPLE = one_line_files(range(100, 132))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "namespaces" / "h3"


@pytest.fixture
def kept(tmp_path):
    return tmp_path / "kept" / "run"


@pytest.fixture
def mend(folder, kept):
    """RepairPlan these files, and checks what must hold after any repair."""

    def mend(files, has_columns=True):
        lay_out(folder, files)
        before, told = contents(folder), []
        plan = plan_repairs(folder, has_columns=has_columns)
        assert contents(folder) == before

        def before_change(repairs):
            assert before.items() <= contents(folder).items()
            told.append(repairs)

        done = repair(folder, has_columns=has_columns, keep_in=kept, before_change=before_change)

        assert told == [plan] == [done]
        assert "private" not in repr(done)
        assert contents(kept / "files") == dict(before.items() - contents(folder).items())
        assert examine(folder, has_columns=has_columns).totals == {}
        assert plan_repairs(folder, has_columns=has_columns) == RepairPlan([], [])
        return done

    return mend


def causes(done):
    return {each.cause for each in done.repairs}


def set_aside(done):
    return [each.memory_id for each in done.set_aside if each.memory_id]


@pytest.mark.parametrize("has_columns", [True, False])
@pytest.mark.parametrize(
    ("cause", "data", "left", "fragment"),
    [
        ("torn", line(2)[:-30], b"", line(2)[:-30]),
        ("torn", line(2)[:-30] + b"\n" + line(3), line(3), line(2)[:-30]),
        ("torn", line(2).replace(b"text 2", b"\xff"), b"", b"\xff"),
        ("zero_bytes", b"\0" * 200, b"", b"\0" * 200),
        ("glued", line(2)[:-30] + line(3), line(3), line(2)[:-30]),
        ("glued", line(2).partition(b'{"tick"')[0] + line(3), line(3), b'"attributes":'),
        ("glued", b"\0" * 200 + line(3), line(3), b"\0" * 200),
        ("fused", line(2)[:-1] + line(3)[:-1] + line(4), line(2) + line(3) + line(4), None),
        ("no_newline", line(2)[:-1], line(2), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_line_loses_only_its_fragment(mend, folder, kept, has_columns, cause, data, left, fragment):
    done = mend({CURRENT: line(1) + data, f"{AUGUST}/0001.jsonl": line(9)}, has_columns)

    assert [(each.cause, each.file) for each in done.repairs] == [(cause, CURRENT)]
    assert (folder / CURRENT).read_bytes() == line(1) + left
    assert [each[:4] for each in done.set_aside] == ([(None, None, CURRENT, 2)] if fragment else [])
    assert not fragment or fragment in (kept / "fragments.txt").read_bytes()


def test_a_record_that_an_editor_spread_over_lines_is_kept(mend, folder):
    mend({CURRENT: line(1) + json.dumps(json.loads(line(2)), indent=2).encode() + b"\r\n" + line(3)})

    assert served(folder) == [1, 2, 3]


@pytest.mark.parametrize("manifest", [b'{"partitions": ["ev', b"[]", b'{"partitions": ["event/2026-08"]}'])
def test_the_manifest_gets_every_partition(mend, folder, manifest):
    mend({CURRENT: line(1), "config/2026-07/current.jsonl": line(2), "manifest.json": manifest})

    assert served(folder) == [1, 2]


@pytest.mark.parametrize(
    ("cause", "harmful"),
    [
        ("lone_surrogate", line(2, {"tick": 2, "note": "\ud83d"})),
        ("lone_surrogate", line(2, key="/\ud83d")),
        ("huge_integer", line(2, {"tick": 2**63})),
        ("case_clash", line(2, {"Tick": 2})),
        ("date_formats", line(2, {"tick": 2, "until": "27-08-2026"})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_the_later_record_of_a_clash_is_set_aside(mend, folder, kept, cause, harmful):
    # The later record is in the file that is read first.
    done = mend(
        {
            CURRENT: line(1),
            f"{AUGUST}/0001.jsonl": line(3, {"day": "2026-08-07"}, second=0) + harmful,
        }
    )

    assert (causes(done), set_aside(done), served(folder)) == ({cause}, [id_of(2)], [1, 3])
    assert "post it again" in done.set_aside[0].why
    assert done.set_aside[0].key.encode()
    assert (kept / "set-aside.jsonl").read_bytes() == harmful
    assert {path.stat().st_mode & 0o777 for path in kept.parent.rglob("*")} == {0o700, 0o600}


def test_a_deleted_record_yields_to_a_later_live_one(mend, folder):
    done = mend({CURRENT: line(1, {"Tick": 1}) + tombstone(1, {"Tick": 1}) + line(2)})

    assert [(each.memory_id, each.is_deleted) for each in done.set_aside] == [(id_of(1), True)] * 2
    assert served(folder) == [2]


@pytest.mark.parametrize("attributes", [{"Tick": 1}, {"tick": 2**63}, {"tombstone_reason": "\ud83d"}])
def test_a_tombstone_that_is_set_aside_leaves_a_bare_one(mend, folder, attributes):
    mend({CURRENT: line(1) + line(2) + tombstone(1, attributes)})

    assert served(folder) == [2]
    assert line(1) in (folder / CURRENT).read_bytes()


@pytest.mark.parametrize("until", [b'","key', b'"domain', b'"author', b"mbstone", b'"attributes'])
def test_a_torn_tombstone_keeps_its_record_deleted(mend, folder, until):
    mend({CURRENT: line(1) + line(2) + tombstone(1).partition(until)[0] + line(3)})

    assert served(folder) == [2, 3]


def test_a_torn_tombstone_keeps_a_record_deleted_that_is_restored_later(mend, folder):
    mend({CURRENT: line(2) + tombstone(1)[:-9]})
    add(folder, [Addition(id_of(1), AUGUST, line(1))], has_columns=True)

    assert served(folder) == [2]


@pytest.mark.parametrize(
    "files",
    [
        {CURRENT: line(1) + line(1)[:-9]},
        {CURRENT: line(1) + line(1).partition(b'"author')[0]},
        {CURRENT: line(1) + line(2, {"id": id_of(1), "more": 1})[:-9]},
        {CURRENT: line(1)[:50], f"{AUGUST}/0000-restored-0001-abc.jsonl": line(1)},
    ],
)
def test_a_fragment_that_only_repeats_an_id_deletes_nothing(mend, folder, files):
    mend(files)

    assert served(folder) == [1]


@pytest.mark.parametrize(
    ("cause", "late", "expected"),
    [
        ("late_name", line(1, {"marker": "x"}), [1, *range(100, 132)]),
        ("late_type", line(1, {"tick": "many"}), [1, *range(100, 132)]),
        ("late_name", tombstone(100, {"tick": 100, "tombstone_reason": "x"}), [*range(101, 132)]),
    ],
    ids=["name", "type", "tombstone"],
)
def test_merging_cures_what_comes_after_the_sample(mend, folder, cause, late, expected):
    done = mend(SAMPLE | {CURRENT: late})

    assert (causes(done), done.set_aside, served(folder)) == ({cause}, [], expected)
    assert len(contents(folder)) == 2


def test_more_partitions_than_the_sample_holds_are_cured_too(mend, folder):
    files = {f"event/{1950 + n}-01/current.jsonl": line(n, {"tick": n, f"own{n // 8}": 1}) for n in range(45)}

    done = mend(files | {"config/1950-01/current.jsonl": line(45, {"tick": "text"}, domain="config")})

    assert (done.set_aside, served(folder)) == ([], [*range(46)])


def test_a_merge_is_offered_before_it_is_needed(mend, folder, tmp_path):
    lay_out(tmp_path / "few", one_line_files(range(23)))
    lay_out(tmp_path / "months", {f"event/{1950 + n}-01/current.jsonl": line(n) for n in range(40)})

    done = mend(one_line_files(range(24)))

    assert [(each.cause, each.is_needed) for each in done.repairs] == [("many_files", False)]
    assert served(folder) == [*range(24)]
    assert [plan_repairs(tmp_path / name, has_columns=True).repairs for name in ("few", "months")] == [[], []]


def test_the_offered_merge_makes_room_for_what_a_restore_withheld(mend, folder):
    files = one_line_files(range(10, 41)) | {CURRENT: line(7, {"only_here": 1})}
    lay_out(folder, files)
    lost = [Addition(id_of(1), AUGUST, line(1, {"new": 1}))]
    assert list(add(folder, lost, has_columns=True)) == [id_of(1)]

    mend(files)

    assert (add(folder, lost, has_columns=True), len(served(folder))) == ({}, 33)


def test_a_sound_or_missing_namespace_is_left_alone(folder, kept):
    assert repair(folder, has_columns=True, keep_in=kept, before_change=pytest.fail) == RepairPlan([], [])
    lay_out(folder, SAMPLE | {CURRENT: line(1, {"Tick": 2**63}), f"{AUGUST}/data-1.parquet": b""})

    assert repair(folder, has_columns=False, keep_in=kept, before_change=pytest.fail) == RepairPlan([], [])
    assert not kept.parent.exists()


def test_every_record_is_listed_but_not_every_fragment(mend):
    done = mend({CURRENT: line(0) + b"".join(b"{torn\n" + line(n, {"tick": 2**63}) for n in range(1, 31))})

    assert (len(set_aside(done)), len(done.set_aside), len(done.repairs)) == (30, 40, 20)
    assert done.repairs[-1].what.endswith("(and 20 more like it).")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_repaired_file_keeps_its_owner_and_mode(mend, folder):
    lay_out(folder, {CURRENT: b""})
    os.chown(folder / CURRENT, 1234, 5678)
    (folder / CURRENT).chmod(0o640)

    mend({CURRENT: line(1)[:-1]})

    found = (folder / CURRENT).stat()
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == (1234, 5678, 0o640)


def test_a_write_during_the_repair_stops_it(folder, kept):
    lay_out(folder, {CURRENT: b"{torn\n"})

    def write(_):
        (folder / CURRENT).write_bytes(b"{torn\n" + line(1))

    with pytest.raises(StoreError, match="something wrote to"):
        repair(folder, has_columns=True, keep_in=kept, before_change=write)
    assert (folder / CURRENT).read_bytes() == b"{torn\n" + line(1)


def test_nothing_changes_if_the_files_cannot_be_kept(folder, kept):
    lay_out(folder, {CURRENT: b"{torn\n"})
    kept.parent.write_text("in the way")
    before = contents(folder)

    with pytest.raises(StoreError, match="kept"):
        repair(folder, has_columns=True, keep_in=kept, before_change=pytest.fail)
    assert contents(folder) == before


def damaged_store(chance, most_files):
    """Its files, the lines of its whole live records by number, and the numbers that must stay served."""
    attributes = [None] * 6 + [{}, {"new": [1]}, {"Tick": 1}, {"big": 2**63}, {"s": "\ud83d"}, {"tick": "x"}]
    partitions = [AUGUST, "event/2026-07", "config/2026-08"][: chance.randint(1, 3)]
    names = [f"{chance.choice(partitions)}/{number:04}.jsonl" for number in range(most_files)]
    files, live, innocent = dict.fromkeys(names, b""), {}, set()

    def append(text):
        debris = chance.choice([b""] * 6 + [b"\0" * 9, line(999)[: chance.randrange(1, 150)]])
        files[chance.choice(names)] += debris + (text[:-1] if chance.random() < 0.15 else text)

    for number in range(most_files + 8):
        chosen = chance.choice(attributes) if number else None
        append(line(number, chosen))
        if number and chance.random() < 0.3:
            text = tombstone(number, chance.choice([*attributes, {"tombstone_reason": "x"}]))
            if chance.random() < 0.3:
                files[chance.choice(names)] += b"\n" + text[: chance.randrange(43, len(text) - 2)] + b"\n"
            else:
                append(text)
        else:
            live[number] = line(number, chosen)
            if not (chosen or {}).keys() & {"Tick", "big", "s"}:
                innocent.add(number)
    manifest = chance.choice([None, None, b"{", b'{"partitions": ["event/2026-08/"]}'])
    return files | ({"manifest.json": manifest} if manifest else {}), live, innocent


def check_repair(root, seed, most_files, step):
    """Whether the kill at `step` struck."""
    files, live, innocent = damaged_store(random.Random(seed), most_files)
    folder, listed = root / "h3", set()
    lay_out(folder, files)

    def run(name):
        repair(
            folder,
            has_columns=True,
            keep_in=root / name,
            before_change=lambda plan: listed.update(set_aside(plan)),
        )

    with killed_at(step) as struck:
        run("first")
    with killed_at(10**9):
        run("second")

    assert served(folder) == sorted(innocent), (seed, step)
    aside = b"".join(path.read_bytes() for path in root.glob("*/set-aside.jsonl"))
    stored = b"".join(contents(folder).values())
    for number, text in live.items():
        assert text in stored if number in innocent else (text in aside and id_of(number) in listed)
    return bool(struck)


@pytest.mark.parametrize("most_files", [3, 40])
def test_no_whole_record_is_lost_and_no_deleted_one_returns(tmp_path, most_files):
    for seed in range(12):
        check_repair(tmp_path / str(seed), seed, most_files, step=10**9)


@pytest.mark.parametrize(("seed", "most_files"), [(0, 2), (1, 3)])
def test_after_a_kill_at_any_step_a_second_repair_reaches_the_same_records(tmp_path, seed, most_files):
    steps = itertools.count()
    while check_repair(tmp_path / str(step := next(steps)), seed, most_files, step):
        pass
    assert step > 15


def test_so_does_a_merge_that_is_killed(tmp_path, monkeypatch):
    # With a sample this small, three files need a merge as forty would, in far fewer steps.
    for module in ("proxy.duckbrain.inference", "proxy.recovery.repair", "proxy.testing.reads"):
        monkeypatch.setattr(f"{module}.SAMPLED_FILES", 2)
    step = 0
    while check_repair(tmp_path / str(step), 2, 4, step):
        step += 1
    assert list((tmp_path / str(step)).glob("h3/*/*/0000-merged-*.jsonl"))

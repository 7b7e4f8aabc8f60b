"""Repairs a namespace's files, while DuckBrain is stopped. All but `Repairer` is blocking code.

`salvage.py` reads what is whole in the files, a `_Plan` arranges those lines, and `repair` puts the result in
place. A `Repairer` sees to it that nothing writes meanwhile. What always holds:

- No record's text is edited. A line stays, moves to another file of its domain, or is set aside.
- Only what no arrangement of the files can make readable is set aside. Of two records that clash, the
  deleted one goes, or else the later one. A tombstone that goes leaves a bare one behind.
- Nothing changes until the result has been staged and read as DuckBrain would, and every file that will be
  replaced or removed has been kept outside the store.
- New files are in place before old ones are removed. So after a crash a line may be there twice, which a read
  takes for one record, and is never missing. The next repair plans from the files as they then are.
"""

import asyncio
import os
import time
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from outbox.edits import Edits
from outbox.entry import Cause, Code, Move, State
from outbox.files import beside
from outbox.rows import Filter
from outbox.store import Database, Outbox
from proxy.duckbrain import damage
from proxy.duckbrain.damage import Damage, Harm
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.files import (
    MANIFEST,
    StoreError,
    running,
)
from proxy.duckbrain.inference import (
    SAMPLED_FILES,
    File,
    Guess,
    Misfit,
    Mismatch,
    examples,
    examples_first,
    left_out,
)
from proxy.engine import actions
from proxy.recovery import store
from proxy.recovery.salvage import Salvage

IS_RUNNING = "DuckBrain is running, and existing files are changed only while it is stopped"
# The setting that tells a pause which a repair began from an operator's, even after a crash.
_OWN_PAUSE = "paused_for_repair"
MANY_FILES = "many_files"
# Below `keep_in`.
KEPT, SET_ASIDE, FRAGMENTS = "files", "set-aside.jsonl", "fragments.txt"
# The folder beside the outbox has one for each repair, and in that one for its namespace.
_REPAIRS, _MOMENT = ".repairs", "%Y%m%dT%H%M%S.%fZ"

# August makes a file for each write once a partition has 1,000 lines. A merge is offered this many before.
_MARGIN = 8
# It sorts before DuckBrain's own files, so it stays in the sample. Its final name adds a hash.
_MERGED = "0000-merged"
_SHOWN = 10

_DROP = "the repair moves the fragment aside"
_REBUILD = "the repair writes it anew, with every partition"
_WHAT_IT_DOES: dict[Harm | Misfit, str] = {
    Harm.TORN: _DROP,
    Harm.ZEROS: _DROP,
    Harm.GLUED: "the repair keeps the record and moves the rest aside",
    Harm.FUSED: "the repair gives each record a line of its own",
    Harm.SURROGATE: "the repair sets the record aside",
    Harm.NO_NEWLINE: "the repair adds the newline",
    Harm.NO_MANIFEST: _REBUILD,
    Harm.BAD_MANIFEST: _REBUILD,
    Harm.UNLISTED: "the repair lists it",
}
_MERGE = "the repair merges the files of each partition into one"
_CORRECTIONS: dict[Harm | Misfit, str] = {
    Harm.SURROGATE: r"Replace the unpaired escape (\ud800 to \udfff) with \ufffd",
    Misfit.CASE_CLASH: "Spell the name as the other records do",
    Misfit.HUGE_INTEGER: "Put the number in quotes",
    Misfit.DATE_FORMATS: "Write the date or time as the other records do",
    Misfit.LATE_NAME: "Leave that member out",
    Misfit.LATE_TYPE: "Give the value the type that it has in the other records",
}


class Repair(NamedTuple):
    # A `Harm`, a `Misfit` or `MANY_FILES`.
    cause: str
    # Relative to the namespace's folder, which is itself ".".
    file: str
    # What is wrong and what the repair does. It never quotes a record.
    what: str
    # False for an offer: the namespace is still served in full.
    is_needed: bool


class SetAside(NamedTuple):
    # None for a fragment.
    memory_id: str | None
    key: str | None
    file: str
    line: int
    why: str
    # A tombstone, or a record that one cancels. Nobody should post it again.
    is_deleted: bool = False


class RepairPlan(NamedTuple):
    # The first few of each cause. The last of those says how many more there are.
    repairs: list[Repair]
    # Every whole record, and the first few fragments.
    set_aside: list[SetAside]
    # Where the files were kept that it has changed, or else why it changed none.
    kept_in: Path | None = None
    obstacle: str | None = None

    @property
    def is_needed(self) -> bool:
        """Whether there is damage that is still there."""
        return not self.kept_in and any(each.is_needed for each in self.repairs)


@dataclass
class Repairer:
    outbox: Outbox
    # Whether nothing listens at DuckBrain's address.
    is_silent: Callable[[], Awaitable[bool]]
    progress: Callable[[str], None]

    async def run(self, namespace: str, folder: Path | None, *, has_columns: bool, apply: bool) -> RepairPlan:
        """Plans a namespace's repairs, and with `apply` makes them. Raises `OutboxError`."""
        if apply:
            await self.outbox.write(_end_pause)
        repairs = RepairPlan([], [])
        if folder is None or not await asyncio.to_thread(folder.is_dir):
            return repairs
        try:
            with or_no_verdict():
                planning = partial(plan_repairs, folder, has_columns=has_columns, progress=self.progress)
                repairs = await asyncio.to_thread(planning)
                if not repairs.repairs:
                    return repairs
                if not await self.is_silent() or await asyncio.to_thread(_is_in_use, folder.parent):
                    return repairs._replace(obstacle=IS_RUNNING)
                if apply:
                    repairs = await self._repair(namespace, folder, has_columns)
                    # Whether DuckBrain reads it now is for the next check to say.
                    await self.outbox.write(lambda edits: edits.checks.update(namespace, stamp=None))
        except NoVerdict as error:
            return repairs._replace(obstacle=str(error))
        return repairs

    async def _repair(self, namespace: str, folder: Path, has_columns: bool) -> RepairPlan:
        keep_in = beside(self.outbox.path, _REPAIRS) / datetime.now(UTC).strftime(_MOMENT) / namespace

        def before_change(repairs: RepairPlan) -> None:
            with closing(Database(self.outbox.path)) as database:
                database.commit_one(partial(_note_set_aside, namespace, repairs, keep_in))

        work = partial(repair, folder, has_columns=has_columns, keep_in=keep_in, progress=self.progress)
        # Should DuckBrain be started meanwhile, half-moved files must not prove a write absent.
        await self.outbox.write(_begin_pause)
        try:
            return (await asyncio.to_thread(work, before_change=before_change))._replace(kept_in=keep_in)
        finally:
            await self.outbox.write(_end_pause)


def _begin_pause(edits: Edits) -> None:
    if actions.note_paused(edits, True):
        edits.keep_setting(_OWN_PAUSE, True)


def _end_pause(edits: Edits) -> None:
    if edits.setting(_OWN_PAUSE):
        edits.keep_setting(_OWN_PAUSE, False)
        actions.note_paused(edits, False)


def _is_in_use(root: Path) -> bool:
    """`duckbrain stdio` writes the files too, and listens on no port."""
    return any(used.resolve() == root.resolve() for _, used in running())


def _note_set_aside(namespace: str, repairs: RepairPlan, kept_in: Path, edits: Edits) -> None:
    """Restoring such a record, or sending its entry again, would make the namespace unreadable again."""
    records, at = edits.records, time.time()
    cause = f"a repair has set it aside in {kept_in}, since DuckBrain could not read the namespace with it"
    for aside in (each for each in repairs.set_aside if each.memory_id and not each.is_deleted):
        record = records.with_memory_id(namespace, aside.memory_id)
        if record and record.is_standing:
            records.write_off(record, cause)
        for entry in list(edits.matching(Filter((State.POSTED, State.UNKNOWN), namespace, aside.key))):
            if entry.key == aside.key and entry.memory_id in (None, aside.memory_id) and not entry.is_change:
                edits.move(entry, Move.PARK, at=at, cause=Cause(Code.GUARD, cause))


def plan_repairs(
    folder: Path, *, has_columns: bool, progress: Callable[[str], None] = lambda _: None
) -> RepairPlan:
    """What `repair` would do. It only reads, so DuckBrain may run. Raises `StoreError`."""
    with store.explained(folder):
        return _Plan(folder, has_columns, progress).summary()


def repair(
    folder: Path,
    *,
    has_columns: bool,
    keep_in: Path,
    before_change: Callable[[RepairPlan], None],
    progress: Callable[[str], None] = lambda _: None,
) -> RepairPlan:
    """With nothing to repair it makes no `keep_in` and does not call `before_change`. Raises `StoreError`."""
    with store.explained(folder):
        if not folder.is_dir():
            return RepairPlan([], [])
        if keep_in.resolve().is_relative_to(folder.resolve()):
            raise StoreError(f"the files of {folder} cannot be kept inside it, in {keep_in}")
        with store.locked(folder) as staging:
            plan = _Plan(folder, has_columns, progress)
            summary = plan.summary()
            if summary.repairs:
                new, old = _stage(plan, staging, progress)
                _keep(plan, old, keep_in, progress)
                before_change(summary)
                _put_in_place(plan, staging, new, old)
            return summary


class _Layout(NamedTuple):
    """Partitions and files, in the order in which DuckBrain would read them."""

    partitions: list[str]
    files: list[tuple[str, Sequence[int]]]


# Lays out the lines that a test lets in, or all of them.
_Arrange = Callable[[Callable[[int], bool] | None], _Layout]


class _Plan:
    def __init__(self, folder: Path, has_columns: bool, progress: Callable[[str], None]) -> None:
        self.folder, self.has_columns = folder, has_columns
        self.found = damage.partitions(folder)
        self._order = [*self.found.read, *self.found.unlisted]
        if outside := next((each for each in self._order if each.split("/")[0] in (".", "..")), None):
            raise StoreError(
                f"{folder / MANIFEST} lists {outside!r}, which is no partition. Remove that entry"
            )
        self._names = {partition: damage.chunks(folder, partition) for partition in self._order}
        self._guess = Guess()
        self.salvage = salvage = Salvage(folder, self._guess if has_columns else None)
        salvage.read([*chain(*self._names.values())], progress)

        self._repairs = [
            _repair(each, _WHAT_IT_DOES[each.cause])
            for each in (*self.found.damage, *salvage.damage)
            if each.cause is not Harm.PARQUET
        ]
        for place in salvage.complete_tombstones():
            torn = Damage(Harm.TORN, *place, "is what remains of a deletion")
            self._repairs.insert(
                0, _repair(torn, "the repair completes it, so that the record stays deleted")
            )
        # The lines that are set aside, each with what is wrong.
        self.out: dict[int, tuple[Harm | Misfit, str]] = dict.fromkeys(
            salvage.unreadable, (Harm.SURROGATE, damage.HAS_SURROGATE)
        )
        salvage.remove(salvage.unreadable)
        self.layout = self._fit() if has_columns else self._in_place(None)

    def _in_place(self, is_in: Callable[[int], bool] | None) -> _Layout:
        files = self.salvage.files
        names = (name for partition in self._order for name in self._names[partition] if name in files)
        return _Layout(
            self._order, [(name, [*filter(is_in, files[name])] if is_in else files[name]) for name in names]
        )

    def _merged(self, is_in: Callable[[int], bool] | None) -> _Layout:
        salvage, held = self.salvage, dict[str, Sequence[int]]()
        seen: dict[str, set[int]] = {}
        for partition, names in self._names.items():
            lines, known = array("I"), seen.setdefault(_domain(partition), set())
            for line in chain(*(salvage.files.get(name, ()) for name in names)):
                if salvage.hashes[line] not in known and (is_in is None or is_in(line)):
                    known.add(salvage.hashes[line])
                    lines.append(line)
            held[partition] = lines
        if sum(map(bool, held.values())) > SAMPLED_FILES - _MARGIN:
            held = self._gathered(held)
        ordered = partial(examples_first, shapes=salvage.shapes, owners=salvage.owners)
        return _Layout(
            [*held], [(f"{name}/{_MERGED}", ordered(lines)) for name, lines in held.items() if lines]
        )

    def _gathered(self, held: dict[str, Sequence[int]]) -> dict[str, Sequence[int]]:
        """With too many partitions to sample, each domain's newest leads and takes a record of each shape.

        Reads choose files by domain and never by month, so they serve a record from there as before.
        """
        owners, leading = self.salvage.owners, dict[str, Sequence[int]]()
        for domain in dict.fromkeys(map(_domain, held)):
            newest, *older = sorted((name for name in held if _domain(name) == domain), reverse=True)
            lines = [*chain(held[newest], *(held[name] for name in older))]
            moving = examples(lines, self.salvage.shapes, owners)
            moved = [line for name in reversed(older) for line in held[name] if owners[line] in moving]
            leading[newest] = [*moved, *held[newest]]
            for name in older:
                held[name] = [line for line in held[name] if owners[line] not in moving]
        return leading | {name: lines for name, lines in held.items() if name not in leading}

    def _misfits(self, layout: _Layout, *, after: int = 0) -> Iterator[Mismatch]:
        """The place of each is a line of `salvage`. `after` is how many new files would come before."""
        shapes = self.salvage.shapes
        files = [File(name, [shapes[line] for line in lines], lines) for name, lines in layout.files]
        return self._guess.misfits([File("", (), ())] * after + files)

    def _fit(self) -> _Layout:
        salvage, layout = self.salvage, self._in_place(None)
        while any(self._misfits(layout)):
            merged = self._merged(None)
            if not any(self._misfits(merged)):
                for misfit in self._misfits(layout):
                    late = Damage(misfit.cause, *salvage.place(misfit.place.line), misfit.what)
                    self._repairs.append(_repair(late, _MERGE))
                return merged
            out = min(self._left_out(self._merged), self._left_out(self._in_place), key=len)
            if not out or out.keys() & salvage.bare:
                raise StoreError(f"no arrangement of the files in {self.folder} would be readable")
            for line, misfit in out.items():
                self.out[line] = misfit.cause, misfit.what
                found = Damage(misfit.cause, *salvage.place(line), misfit.what)
                self._repairs.append(_repair(found, "the repair sets the line aside"))
            salvage.remove(out)
            layout = self._in_place(None)
        return self._offer(layout) or layout

    def _left_out(self, arrange: _Arrange) -> dict[int, Mismatch]:
        salvage = self.salvage
        lines = sorted(chain(*salvage.files.values()), key=salvage.times.__getitem__)
        # Lines of one shape share a fate, unless only some of them are deleted. Live ones have priority.
        groups = [2 * shape + salvage.is_deleted(line) for line, shape in enumerate(salvage.shapes)]
        by_priority = sorted(dict.fromkeys(groups[line] for line in lines), key=lambda group: group % 2)

        def trial(taken: set[int]) -> list[tuple[Mismatch, int | None]]:
            misfits = self._misfits(arrange(lambda line: groups[line] in taken))
            return [(each, None if each.is_sampled else groups[each.place.line]) for each in misfits]

        out = left_out(by_priority, trial)
        return {line: out[groups[line]] for line in lines if groups[line] in out}

    def _offer(self, layout: _Layout) -> _Layout | None:
        """A merge, if it would take many files away, or keep the next few from making it unreadable."""
        count = len(layout.files)
        if count < SAMPLED_FILES - _MARGIN:
            return None
        is_at_risk = any(self._misfits(layout, after=_MARGIN))
        has_many = count - len({name.rpartition("/")[0] for name, _ in layout.files}) >= _MARGIN
        if not (is_at_risk or has_many):
            return None
        merged = self._merged(None)
        if any(self._misfits(merged)) or (not has_many and any(self._misfits(merged, after=_MARGIN))):
            return None
        what = (
            f"The namespace has {count:,} files, and an attribute name that is not in the first "
            f"{SAMPLED_FILES} makes it unreadable; {_MERGE}, which also makes reads faster."
        )
        self._repairs.append(Repair(MANY_FILES, ".", what, is_needed=False))
        return merged

    def summary(self) -> RepairPlan:
        totals, shown = Counter(each.cause for each in self._repairs), Counter[str]()
        repairs = []
        for each in self._repairs:
            shown[each.cause] += 1
            if shown[each.cause] == _SHOWN and (more := totals[each.cause] - _SHOWN):
                repairs.append(each._replace(what=f"{each.what[:-1]} (and {more:,} more like it)."))
            elif shown[each.cause] <= _SHOWN:
                repairs.append(each)
        fragments = [
            SetAside(None, None, *place, "It is no whole record, so there is nothing to post.")
            for place, _ in islice(self.salvage.fragments, _SHOWN)
        ]
        records = [self._set_aside(line) for line in self.lines_set_aside()]
        return RepairPlan(repairs, records + fragments)

    def lines_set_aside(self) -> list[int]:
        return sorted({self.salvage.hashes[line]: line for line in self.out}.values())

    def _set_aside(self, line: int) -> SetAside:
        row, (cause, what), is_deleted = self.salvage.row(line), self.out[line], self.salvage.is_deleted(line)
        then = "The memory stays deleted" if is_deleted else f"{_CORRECTIONS[cause]}, and post it again"
        # A key can itself hold the lone surrogate, and then could not be printed or stored.
        memory_id, key = (
            value.encode(errors="backslashreplace").decode() if isinstance(value, str) else None
            for value in (row.get("id"), row.get("key"))
        )
        return SetAside(memory_id, key, *self.salvage.place(line), f"It {what}. {then}.", is_deleted)


def _domain(partition: str) -> str:
    return partition.partition("/")[0]


def _repair(found: Damage, action: str) -> Repair:
    subject = f"Line {found.line}" if found.line and found.file != MANIFEST else "It"
    what = f"{subject} {found.what}; {action}."
    return Repair(found.cause.value, found.file, what, is_needed=found.cause is not Harm.NO_NEWLINE)


def _stage(plan: _Plan, staging: Path, progress: Callable[[str], None]) -> tuple[list[str], list[str]]:
    """Builds the whole result in `staging`, and reads it. Gives the files to put in, and those that go."""
    folder, salvage, new, staying = plan.folder, plan.salvage, list[str](), set[str]()
    staging.mkdir()
    listed = plan.found.listed
    if plan.layout.partitions != plan.found.read or any(each.file == MANIFEST for each in plan.found.damage):
        is_extended = plan.layout.partitions[: len(listed)] == plan.found.read
        listed = listed if is_extended else []
        listed = [*listed, *(f"{name}/" for name in plan.layout.partitions[len(listed) :])]
        new.append(MANIFEST)
    store.write(staging / MANIFEST, [store.manifest_text(folder, listed)], store.model_for(folder, ""))

    for name, lines in dict(plan.layout.files).items():
        partition = name.rpartition("/")[0]
        (staging / partition).mkdir(parents=True, exist_ok=True)
        source = name if name in salvage.files else salvage.place(lines[0]).file
        is_as_it_was = source not in salvage.changed and salvage.files[source] == array("I", lines)
        if is_as_it_was and source.rpartition("/")[0] == partition:
            (staging / source).symlink_to((folder / source).absolute())
            staying.add(source)
            continue
        progress(f"repairing: writing {partition}")
        digest = store.write(staging / name, salvage.texts(lines), folder / source)
        if name not in salvage.files:
            staged, name = staging / name, f"{name}-{digest}.jsonl"
            staged.rename(staging / name)
        new.append(name)

    result = damage.examine(staging, has_columns=plan.has_columns, progress=progress)
    for each in result.damage:
        raise StoreError(f"{folder} is left as it is, since after a repair {each.file} {each.what}")
    # Counted from the files as they were read, so that a line which the layout dropped is noticed.
    whole = [*chain(*salvage.files.values())]
    deleted = {salvage.owners[line] for line in whole if line in salvage.tombstones}
    live = {salvage.owners[line] for line in whole} - deleted
    if (result.live_records, result.tombstones) != (len(live), len(deleted)):
        raise StoreError(f"{folder} is left as it is, since a repair would not have kept every record")

    # The damaged go first. A fragment is judged by the files around it, so it must not outlast them.
    old = sorted(salvage.files.keys() - staying, key=lambda name: (name not in salvage.changed, name))
    return new, ([MANIFEST] if MANIFEST in new and (folder / MANIFEST).exists() else []) + old


def _keep(plan: _Plan, old: list[str], keep_in: Path, progress: Callable[[str], None]) -> None:
    salvage, folders = plan.salvage, {keep_in.parent}

    def make(folder: Path) -> None:
        if not folder.is_dir():
            make(folder.parent)
            folder.mkdir(mode=0o700)
            folders.add(folder.parent)

    def keep(name: str, pieces: Iterable[bytes]) -> None:
        make((keep_in / name).parent)
        folders.add((keep_in / name).parent)
        with open(keep_in / name, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())

    make(keep_in)
    for count, name in enumerate(old):
        progress(f"repairing: keeping {count:,} of {len(old):,} files")
        with (plan.folder / name).open("rb") as original:
            keep(f"{KEPT}/{name}", original)
    if plan.out:
        keep(SET_ASIDE, salvage.texts(plan.lines_set_aside()))
    if salvage.fragments:
        keep(FRAGMENTS, (b"# %s\n%s\n" % (os.fsencode(str(at)), text) for at, text in salvage.fragments))
    for folder in folders:
        store.sync(folder)


def prune_kept(outbox: Path, *, before: float, but: Collection[str]) -> None:
    """Removes the copies of files that earlier repairs kept, except for the namespaces in `but`.

    Each of their lines went into the repaired files, `SET_ASIDE` or `FRAGMENTS`, and those two stay for good.
    """
    for kept in list(beside(outbox, _REPAIRS).glob(f"*/*/{KEPT}")):
        with suppress(OSError, ValueError):  # another user's, or not a repair's at all
            moment = datetime.strptime(kept.parent.parent.name, _MOMENT).replace(tzinfo=UTC)
            if moment.timestamp() >= before or kept.parent.name in but or kept.is_symlink():
                continue
            # Nothing was salvaged of a corrupt manifest.
            is_corrupt = any(each.cause is Harm.BAD_MANIFEST for each in damage.partitions(kept).damage)
            for path in (*sorted(kept.rglob("*"), reverse=True), kept, *kept.parents[:2]):
                if path.is_dir():
                    with suppress(OSError):  # it holds something that stays
                        path.rmdir()
                elif path.suffix == ".jsonl" or (path.name == MANIFEST and not is_corrupt):
                    path.unlink()


def _put_in_place(plan: _Plan, staging: Path, new: list[str], old: list[str]) -> None:
    # DuckBrain's command line and its MCP server on stdio write to the files without the daemon.
    if written := next((name for name in old if name != MANIFEST and plan.salvage.has_changed(name)), None):
        raise StoreError(f"something wrote to {plan.folder / written} meanwhile. Stop it, and repair again")
    for name in new:
        store.move(staging / name, plan.folder / name)
    replaced = set(new)
    removed = [plan.folder / name for name in old if name not in replaced]
    for path in removed:
        path.unlink()
    for folder in {path.parent for path in removed}:
        store.sync(folder)

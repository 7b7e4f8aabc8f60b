"""Ways to take one of recovery's safeguards away, each as the arguments of `monkeypatch.setattr`."""

from outbox.records import Records
from proxy.duckbrain.index import Place
from proxy.engine import rewrites
from proxy.recovery import judge, restore, run
from proxy.recovery.check import Checker
from proxy.recovery.survey import Comparison
from tests.proof.mutations import Mutation, _giving
from tests.proof.recovery.world import NONE, READ_ONLY, WRITABLE


def _judging_as_if(when=lambda _: True, **members):
    real = judge.judge
    return (
        judge,
        "judge",
        lambda record, facts: real(record, facts._replace(**members) if when(facts) else facts),
    )


def _in_any_order():
    real = run.oldest_first
    return [
        (run, "oldest_first", lambda *arguments: real(*arguments)[::-1]),
        _giving(rewrites, "check", None),
    ]


def _a_second_later():
    real = restore.record_row
    return (
        restore,
        "record_row",
        lambda records, record, body: real(records, record._replace(stored_at=record.stored_at + 1), body),
    )


WITHOUT = {
    "the doubt under a listed key": Mutation(
        [_judging_as_if(key_is_known=False)], "deletion undone", {NONE, "direct deletion"}
    ),
    "the memory of a deletion": Mutation(
        [_giving(Records, "note_deleted", None)], "deletion undone", {WRITABLE, "direct deletion", "rollback"}
    ),
    "the order of a key's rewrites": Mutation(_in_any_order(), "buried", {READ_ONLY, "emptied store"}),
    "the search for a stand-in": Mutation(
        [_giving(Comparison, "_stand_in", None)], "copy", {READ_ONLY, "lost lines", "backup put in place"}
    ),
    "the evidence for a deletion": Mutation(
        [_judging_as_if(lambda facts: facts.is_served is False and facts.key_is_known, place=Place.DELETED)],
        "false VERIFIED",
        {NONE, "lost lines"},
    ),
    "the storing of verdicts": Mutation([_giving(Checker, "_keep_verdicts", None)], "false OK", {NONE}),
    "the record's own time": Mutation([_a_second_later()], "altered", {WRITABLE}),
    "the restore into the store": Mutation([_giving(restore, "put_back", {})], "not restored", {WRITABLE}),
}

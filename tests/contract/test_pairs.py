"""The guard's verdict on the second of two writes is what DuckBrain makes of the two.

Each pair has a namespace of its own. A write that the guard passes must leave it readable. One that it
refuses is then sent directly, and must not.

The real server gets 500 pairs, in batches. It grows by 3 MB a namespace, so restart it after a few
batches. `-k 'real and batch00'` chooses one. With DUCKBRAIN_CONTRACT_STORE, its `namespaces` folder, half of
the pairs are judged from the store, and their first write bypasses the proxy.
"""

import os
from functools import partial
from pathlib import Path
from random import Random

import pytest

from outbox.edits import Edits
from tests.contract.client import Client, memory
from tests.contract.conftest import REAL_URL
from tests.harness import Rig

DATES = ["2026-08-07", "07-08-2026", "2026-08-07T09:15:02Z", "2026-08-07 09:15:02", "09:15:02"]
PLAIN = ["prose", 7, 1.5, True, None, [], ["a"], [1], "2026-08-07T09:15:02.000Z"]
LARGE = "x" * 100_000
UUID = "39ff207a-0fe8-452f-86cc-2e1b1d3d3e8d"


def attributes(random, values, depth=0, *, may_differ=True):
    def value():
        if depth < 2 and random.random() < 0.2:
            inner = attributes(random, values, depth + 1, may_differ=may_differ)
            return random.choice([inner, [inner]])
        return random.choice(values)

    names = random.sample(["owner", "due"], random.choice([1, 2, 2]))
    return {random.choice([name] * 5 + [name.title()] * may_differ): value() for name in names}


def pair(seed, *, is_real):
    """How many large records come before, and the two writes.

    The first is harmless by itself. The stand-in has only a coarse model of dates, so it gets none.
    """
    random = Random(seed)
    dates = DATES if is_real else []
    others = random.choice([[], [], [*PLAIN, UUID, "12", "true"]] if is_real else [PLAIN])
    first = attributes(random, random.sample(dates, is_real) * 3 + others, may_differ=False)
    second = attributes(random, dates + others)
    if random.random() < 0.5:
        second = {
            name: random.choice([each, *random.choices(dates + others, k=2)]) for name, each in first.items()
        }
    # Ten fill the first file and each later one has its own, so the second write makes file 32 or 33.
    before = random.choice([39, 40, 40]) if is_real and random.random() < 0.12 else 0
    content, domain = LARGE if before else "text", random.choice(["event", "concept"])
    return (
        before,
        memory("/1", content, attributes=first),
        memory("/2", content, attributes=second, domain=domain),
    )


async def verdict(direct, proxy, seed, *, bypasses, is_real):
    """Whether the guard refused the second write, and how DuckBrain differed, if it did."""
    before, first, second = pair(seed, is_real=is_real)
    for _ in range(before):
        await direct.write("/large", LARGE, attributes={"tick": 1})
    await (direct if bypasses else proxy).write(**first)
    reply = await proxy.post(second)
    if is_refused := reply.status == 400:
        await direct.write(**second)
    is_readable = bool(await direct.items(limit=1))
    return is_refused, (seed, reply.body[:300]) if is_refused == is_readable else None


async def compare(duckbrain, session, folder, seeds, *, store, is_real=False):
    rig, verdicts, base = Rig(session, folder / "outbox.db", duckbrain.url), [], duckbrain.namespace
    try:
        # Half a minute after a write, the real server stands still while it commits each namespace to git.
        await rig.start(deadline=110)
        if store:
            await rig.outbox.write(partial(Edits.keep_setting, name="store", value=str(store)))
        async with Client(rig.url, api_key=duckbrain.api_key) as proxy:
            for seed in seeds:
                duckbrain.namespace = proxy.namespace = f"{base}-{seed}"
                verdicts.append(await verdict(duckbrain, proxy, seed, bypasses=bool(store), is_real=is_real))
    finally:
        await rig.stop()
    return [is_refused for is_refused, _ in verdicts], [each for _, each in verdicts if each]


@pytest.mark.parametrize("duckbrain", ["august"], indirect=True)
@pytest.mark.parametrize("has_store", [False, True])
async def test_the_guard_agrees_with_the_stand_in(duckbrain, session, tmp_path, has_store):
    store = tmp_path if has_store else None
    refused, disagreements = await compare(duckbrain, session, tmp_path / ".state", range(12), store=store)

    assert disagreements == []
    assert {True, False} <= set(refused)


if REAL_URL:

    @pytest.mark.timeout(600)
    @pytest.mark.parametrize("duckbrain", ["real"], indirect=True)
    @pytest.mark.parametrize("batch", range(20), ids="batch{:02}".format)
    async def test_the_guard_agrees_with_the_real_server(duckbrain, session, tmp_path, batch):
        if duckbrain.november:
            pytest.skip("no pair of writes makes a November namespace unreadable")
        store = os.environ.get("DUCKBRAIN_CONTRACT_STORE") if batch % 2 else None
        seeds = range(25 * batch, 25 * (batch + 1))
        refused, disagreements = await compare(
            duckbrain, session, tmp_path, seeds, store=store and Path(store), is_real=True
        )

        print({"refused": refused.count(True), "passed": refused.count(False)})
        assert disagreements == []
        assert {True, False} <= set(refused)

import asyncio
import sys
import time

import aiosqlite
import pytest

pytestmark = pytest.mark.usefixtures("virtual_clock")

# Far beyond the suite's own limit for a test, so a wait that isn't skipped fails.
LONG = 200
WORK = 0.05


async def test_a_wait_is_skipped_on_both_clocks(virtual_clock):
    clocks = (time.time, time.monotonic, asyncio.get_running_loop().time)
    before = [clock() for clock in clocks]

    await asyncio.sleep(LONG)

    assert all(clock() - start >= LONG - 0.001 for clock, start in zip(clocks, before, strict=True))
    assert virtual_clock.skipped > 0


async def test_loops_on_two_threads_wake_in_the_order_of_their_timers():
    woken = []

    async def sleep(seconds):
        await asyncio.sleep(seconds)
        woken.append(seconds)

    await asyncio.gather(asyncio.to_thread(asyncio.run, sleep(LONG / 2)), sleep(LONG / 4), sleep(LONG))

    assert woken == [LONG / 4, LONG / 2, LONG]


async def in_sqlite():
    async with aiosqlite.connect(":memory:") as connection:
        await connection.create_function("work", 1, time.sleep)
        await connection.execute("SELECT work(?)", [WORK])


async def in_a_child():
    await (
        await asyncio.create_subprocess_exec(sys.executable, "-c", f"import time; time.sleep({WORK})")
    ).wait()


@pytest.mark.parametrize("work", [lambda: asyncio.to_thread(time.sleep, WORK), in_sqlite, in_a_child])
async def test_nothing_is_skipped_during_work_elsewhere(virtual_clock, work):
    await asyncio.wait_for(work(), LONG)

    assert virtual_clock.skipped == 0

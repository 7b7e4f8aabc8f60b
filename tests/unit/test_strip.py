"""The strip of ticks."""

from itertools import combinations

import click
from hypothesis import given
from hypothesis import strategies as st

from proxy.cli import findings
from proxy.page.rendering import LEGEND
from proxy.reconcile.census import Tick, TickStatus
from proxy.reconcile.tally import Strip


@given(st.integers(1, 700), st.integers(0, 699), st.sampled_from(TickStatus))
def test_a_strip_is_short_has_every_tick_once_and_hides_none_behind_present_ones(count, place, status):
    odd = place % count + 1
    cells = Strip(
        [Tick(n, status if n == odd else TickStatus.PRESENT, "") for n in range(1, count + 1)]
    ).whole()

    assert len(cells) <= 200
    assert [n for cell in cells for n in range(cell.first, cell.last + 1)] == list(range(1, count + 1))
    assert [cell.status for cell in cells if cell.first <= odd <= cell.last] == [status]
    assert [cell.is_bundle for cell in cells] == sorted((cell.is_bundle for cell in cells), reverse=True)


def test_every_status_has_a_sign_of_its_own():
    assert set(LEGEND) == set(TickStatus)
    assert len({sign for sign, _ in LEGEND.values()}) == len(TickStatus)


def test_the_terminal_shows_the_status_that_the_page_shows():
    for one, other in combinations(TickStatus, 2):
        ticks = [Tick(n, (one, other)[n % 2], "") for n in range(1, 801)]
        report = {"backfilled": [], "ticks": [{"tick": n, "status": status} for n, status, _ in ticks]}
        first_mark = click.unstyle(list(findings._strip(report))[1]).split()[1][0]

        assert first_mark == findings._MARKS[Strip(ticks).whole()[0].status][0]

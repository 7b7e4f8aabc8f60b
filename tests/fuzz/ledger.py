"""Whatever the bytes, the ledger reader gives a sound ledger or a `LedgerError`, and loses no intact row."""

import base64
import json
from contextlib import suppress

from proxy.reconcile.ledger import LedgerError, claims_in, keys_named_in, levels_of, parse_ledger, tick_of

_DETAIL = json.dumps({"tick": 5, "key": "/tick/5", "duckbrain": {"id": "66db1c5e", "key": "/a/5"}})
_ROWS = [
    {"tick_number": 5, "event_type": "audit", "detail": _DETAIL},
    {"tick": "6", "kind": "board", "detail": base64.b64encode(_DETAIL.encode()).decode()},
    {"action": "audit", "detail": json.dumps(_DETAIL), "duckbrain_tick_key": "/tick/5"},
]
SEEDS = [
    "\n".join(map(json.dumps, _ROWS)).encode(),
    json.dumps(_ROWS, indent=1).encode(),
    json.dumps(_ROWS[0]).encode("utf-16"),
]
WORDS = [
    *('"tick_number":', '"detail":', '"chain_key":', r"\ud83d", r"\u006b", r"\"", "\ufeff"),
    *("1e300", "NaN", '{"', "]}"),
]
_INTACT = [b'{"tick_number": %d}' % tick for tick in (1, 2, 3)]


def check(data):
    with suppress(LedgerError):
        _check_sound(parse_ledger(data))
    ledger = parse_ledger(b"\n".join([_INTACT[0], data, *_INTACT[1:]]))
    _check_sound(ledger)
    assert all({"tick_number": tick} in ledger.events(tick) for tick in (1, 2, 3))


def _check_sound(ledger):
    assert ledger.unreadable == sorted(ledger.unreadable)
    for tick in ledger.ticks:
        assert any(tick in each for each in ledger.stretches)
        for row in ledger.events(tick):
            assert tick_of(row) == tick
            # The reader skips most details unparsed, and must miss nothing by that.
            levels = levels_of(row)
            assert set(keys_named_in(levels, tick)) <= set(ledger.named_keys.get(tick, ()))
            claimed = {claim.value for claim in claims_in(levels, tick, 0)}
            assert claimed <= {claim.value for claim in ledger.claims}

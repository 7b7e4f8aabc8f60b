"""The pure protocol keeps its promises in every state that two callers and three faults can reach."""

import pytest

from outbox.entry import Move
from proxy.engine import protocol
from proxy.engine.protocol import Due, LookedUp, Replied
from tests.proof.exploration import PAIRS, Broken, explore
from tests.proof.mutations import deciding_as_if


@pytest.mark.parametrize("pair", PAIRS, ids=" then ".join)
@pytest.mark.slow
def test_no_state_breaks_a_promise(pair):
    _, moves = explore(pair, faults=3)

    assert moves.keys() == set(Move) - {Move.SEND, Move.RETRY, Move.FORCE, Move.DISCARD}


# The patch, and the promise that must then break.
WITHOUT = {
    "the time to settle": ((protocol, "settle_time", lambda **_: 0), "duplicate"),
    "the doubt of a gateway's reply": (deciding_as_if(Replied, is_final=True), "duplicate"),
    "the look for a removal's target": (deciding_as_if(LookedUp, target=None), "false success"),
    "the look after a late refusal": (deciding_as_if(Replied, may_be_late=False), "false failure"),
    "the deadline of a change": (deciding_as_if(Due, time_to_start=1), "too late"),
    "the look after a read-back that showed nothing": (
        (
            protocol,
            "next_step",
            lambda entry, _, step=protocol.next_step: step(entry, protocol.Progress(cleared=True)),
        ),
        "endless",
    ),
}


@pytest.mark.parametrize("safeguard", WITHOUT)
def test_without_a_safeguard_a_promise_breaks(monkeypatch, safeguard):
    patch, promise = WITHOUT[safeguard]
    monkeypatch.setattr(*patch)

    with pytest.raises(Broken) as broken:
        [explore(pair, faults=2) for pair in PAIRS]

    assert broken.value.args[0] == promise

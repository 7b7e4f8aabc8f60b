"""The fuzzers' checks without a fuzzer: on their seeds, and on those with pieces spliced in."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz import guard, ledger


@pytest.mark.parametrize("target", [guard, ledger], ids=["guard", "ledger"])
@given(data=st.data())
def test_a_spliced_seed_passes_the_check(target, data):
    text = data.draw(st.sampled_from(target.SEEDS))
    pieces = st.sampled_from([word.encode() for word in target.WORDS]) | st.binary(max_size=2)
    for at, cut, piece in data.draw(
        st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 3), pieces), max_size=2)
    ):
        text = text[:at] + piece + text[at + cut :]

    target.check(text)

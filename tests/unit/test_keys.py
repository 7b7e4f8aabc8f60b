"""Properties of the key templates, for any template and namespace."""

from contextlib import suppress

from hypothesis import example, given
from hypothesis import strategies as st

from proxy.reconcile.keys import Fit, KeyPolicy, parse_accepted, parse_template, parse_ticks

PIECES = st.lists(st.sampled_from([*"/a0.(*@é", "tick/", "{ns}"]), max_size=3).map("".join)
TEMPLATES = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["/", "/tick/", "{prefix}"]),
    PIECES,
    st.sampled_from(["{tick}", "{tick:03d}", "{tick:01}"]),
    PIECES,
)
NAMESPACES = st.sampled_from(["h3", "a.b", "(", "7", "{tick}", "{ns}", "{prefix}"])
TICKS = st.integers(1, 1200) | st.integers(1, 2**53)


@given(TEMPLATES, NAMESPACES, TICKS)
def test_the_key_that_is_written_is_what_the_template_says_and_counts_for_its_tick(text, namespace, tick):
    policy = KeyPolicy(namespace, parse_template(text))

    key = policy.key_to_write(tick, {})

    assert key == text.format(ns=namespace, prefix=f"/project/{namespace}/tick/", tick=tick)
    assert (policy.locate(key).tick, policy.locate(key).fit) == (tick, Fit.ACCEPTED)


@given(st.lists(TEMPLATES, max_size=2), TICKS, PIECES, PIECES)
def test_no_key_counts_for_a_tick_unless_it_is_one_of_that_ticks(texts, tick, before, after):
    policy = KeyPolicy("h3", accept=[parse_template(text) for text in texts])

    for family in policy.accepted:
        key = f"{family.head}{before}{tick}{after}{family.tail}"
        if (filing := policy.locate(key)) and filing.fit is Fit.ACCEPTED:
            assert key in policy.keys(filing.tick)


@given(
    st.sampled_from(["/t/{tick}", "/t/{tick:03d}", "/tick/{tick:02d}"]),
    st.integers(1, 200),
    st.integers(1, 200),
)
@example("/t/{tick:03d}", 50, 150)
def test_every_accepted_key_of_a_tick_counts_for_it(later, last, tick):
    accept = [parse_accepted(f"/t/{{tick}}@-{last}"), parse_accepted(f"{later}@{last + 1}-")]
    policy = KeyPolicy("h3", parse_template("/new/{tick}"), accept)

    assert len(policy.keys(tick)) == 2
    for key in policy.keys(tick):
        assert (policy.locate(key).tick, policy.locate(key).fit) == (tick, Fit.ACCEPTED)


@given(st.lists(st.sampled_from([*"/{}@-,:0 9\n٥", "{tick}", "{ns}", "{prefix}"])).map("".join))  # noqa: RUF001
def test_any_text_is_a_usable_template_or_is_refused_with_a_reason(text):
    with suppress(ValueError):
        assert all(span and span.start >= 0 for span in parse_ticks(text))
    try:
        template = parse_accepted(text)
    except ValueError as error:
        reason = str(error)
    else:
        assert KeyPolicy("h3", template).key_to_write(1, {}).startswith("/")
        return
    assert reason.startswith("'")

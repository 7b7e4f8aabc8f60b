"""What a reply means, and what a served record says."""

import json

import pytest

from proxy.duckbrain.replies import Meaning, Record, Reply, meaning_of_post, parse_record

DATE = "Fri, 07 Aug 2026 01:00:00 GMT"
GENERIC = {"error": "Internal server error", "code": "INTERNAL_ERROR"}


def reply(status, body=None, headers=()):
    return Reply(status, headers, json.dumps(body).encode())


@pytest.mark.parametrize(
    ("status", "body", "meaning"),
    [
        (200, {"id": "a"}, Meaning.ACCEPTED),
        *((201, body, Meaning.UNKNOWN) for body in ({"id": ""}, {"id": True}, {"id": ["a"]}, ["a"], None)),
        (302, {"id": "a"}, Meaning.UNKNOWN),
        (429, None, Meaning.UNWRITTEN),
        (403, {"code": "HOST_NOT_ALLOWED"}, Meaning.UNWRITTEN),
        (508, {"code": "PROXY_LOOP"}, Meaning.UNWRITTEN),
        (403, {"error": "Forbidden: no access to namespace 'host'"}, Meaning.REFUSED),
        (404, {"code": "NOT_FOUND"}, Meaning.REFUSED),
        (431, None, Meaning.REFUSED),
        (500, GENERIC, Meaning.UNKNOWN),
        (500, {"error": "Invalid input: x", "code": "INTERNAL_ERROR"}, Meaning.UNKNOWN),
        (500, {"code": "DURABILITY_DIR_FSYNC_UNSUPPORTED"}, Meaning.UNKNOWN),
        (500, {"code": "SERIALIZER_LOCKED"}, Meaning.UNKNOWN),
        (503, None, Meaning.UNKNOWN),
    ],
)
def test_only_a_known_reply_rules_out_a_write(status, body, meaning):
    assert meaning_of_post(reply(status, body), body_size=102_400) is meaning


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("3", 3),
        ("Fri, 07 Aug 2026 01:00:30 GMT", 30),
        ("Fri, 07 Aug 2026 00:00:00 GMT", 0),
        ("999999", 600),
        *((value, None) for value in ("", "soon", "-1", "nan", "inf")),
    ],
)
def test_retry_after_is_read_on_duckbrains_clock_and_bounded(value, seconds):
    assert reply(429, headers=(("Date", DATE), ("Retry-After", value))).retry_after == seconds


def test_a_summary_is_one_short_line_without_the_hidden_text():
    said = reply(500, {"error": "a bad a: key_0123456789x" + " y" * 200 + "\nsecond"})

    assert said.summary(hide=["a", "0123456789"]).startswith("500 [hidden] bad [hidden]: key_[hidden]x y")
    assert len(said.summary()) <= 204


def test_one_lone_surrogate_does_not_hide_a_listing():
    assert reply(200, {"items": ["\ud83d", "b"]}).member("items")[1] == "b"


@pytest.mark.parametrize(
    ("sent", "served", "same"),
    [
        ("2026-08-07 01:02:03", {}, True),
        ("prose", {}, False),
        ("12:30", "12:30:00", True),
        ("12:30", "12:31:00", False),
        ("Prose", "prose", False),
        ("prose", None, False),
    ],
)
def test_content_is_compared_with_only_augusts_changes_forgiven(sent, served, same):
    assert Record("a", "/k", {"content": served}).has_content(sent) is same


def test_timestamps_compare_across_their_spellings():
    spellings = ("2026-08-07T01:00:00.500Z", "2026-08-07T03:00:00.500000+02:00", "2026-08-07 01:00:00.5")

    assert {Record("a", "/k", {"timestamp": each}).time for each in spellings} == {1786064400.5}


@pytest.mark.parametrize(
    "item", [None, {"id": "a"}, {"key": "/k"}, {"id": "a", "key": "/k", "isTombstone": True}]
)
def test_a_tombstone_or_a_fragment_is_no_record(item):
    assert parse_record(item) is None


DOMAINS = "Must be one of: person, event, concept, message, config, raw_note"


@pytest.mark.parametrize(
    ("error", "secret", "shown"),
    [
        (f"Invalid domain 'x'. {DOMAINS}", "event", None),
        (f"Invalid domain 'x'. {DOMAINS}", "raw_note", None),
        (f"Invalid domain 'x'. {DOMAINS}", "one", None),
        ('Invalid option: expected one of "person"|"event"|"concept"', "event", None),
        ("Internal server error", "server error", None),
        (f"Invalid domain 'event'. {DOMAINS}", "event", f"Invalid domain '[hidden]'. {DOMAINS}"),
        ("cannot cache event", "event", "cannot cache [hidden]"),
        ("got: Internal server error at 5", "Internal server error at 5", "got: [hidden]"),
        ("got: error error x", "error error", "got: [hidden] x"),
    ],
)
def test_a_secret_is_blanked_where_it_is_echoed_and_not_in_duckbrains_own_words(error, secret, shown):
    assert reply(400, {"error": error}).summary(hide=[secret, "hidden"]) == f"400 {shown or error}"

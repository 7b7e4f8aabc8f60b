"""What the guard refuses, and that it accepts the rest of what DuckBrain does."""

import codecs
import gzip
import json
import zlib
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.duckbrain.write import Refusal, is_write, parse_write
from proxy.testing import Brain, Request

TARGET = "/api/memories?namespace=h3"
JSON = "application/json"
INVALID, NOT_JSON = (400, "VALIDATION_ERROR"), (400, "INVALID_JSON")
TOO_LARGE, UNSUPPORTED = (413, "PAYLOAD_TOO_LARGE"), (415, "UNSUPPORTED_MEDIA_TYPE")


def body(**fields):
    return json.dumps({"key": "/k", "domain": "event", "content": "text", **fields}).encode()


def of_size(size):
    return body(content="x" * (size - len(body(content=""))))


def nested(depth):
    return b'{"key":"/k","domain":"event","content":"c","attributes":{"a":%s}}' % (
        b"[" * depth + b"]" * depth
    )


def headers(content_type=JSON, encoding=""):
    return {"Content-Type": content_type, **({"Content-Encoding": encoding} if encoding else {})}


def parse(raw=None, *, target=TARGET, guard=True, **head):
    raw = body() if raw is None else raw
    return parse_write(target, headers(**head).items(), raw, max_body=102_400, guard=guard)


def case(name, *values):
    return pytest.param(*values, id=name)


BLINDING = [
    {"Tick": 1, "tick": 2},
    {"a": {"Tick": 1, "tick": 2}},
    {"a": [{"Tick": 1}, {"tick": 2}]},
    {"n": 2**63 - 1},
    {"n": [2**64 - 4096]},
    {"n": 1e19},
]
REFUSED = [
    *(
        case(f"{name} is {value!r}", body(**{name: value}), {}, INVALID)
        for name in ("key", "domain", "content")
        for value in (None, "", 0, 7, True, ["/k"], {"a": 1}, "/\ud83d")
    ),
    *(
        case(f"attributes are {value!r}", body(attributes=value), {}, INVALID)
        for value in ([], [1], "text", True, 1, {"a": ["\udc00"]}, {"\ud83d": 1}, *BLINDING)
    ),
    case("no slash", body(key="k"), {}, INVALID),
    case("empty", b"", {}, INVALID),
    case("array", b"[]", {}, INVALID),
    case("deep", nested(201), {}, INVALID),
    case("deeper than Python", nested(40_000), {}, INVALID),
    *(case(repr(raw), raw, {}, NOT_JSON) for raw in (b"{", b" ", b"null", b"7", b'{"a":NaN}', b'{"a":"\0"}')),
    case("one byte over", of_size(102_401), {}, TOO_LARGE),
    case("over once inflated", gzip.compress(of_size(102_401)), {"encoding": "gzip"}, TOO_LARGE),
    case("not gzip", body(), {"encoding": "gzip"}, NOT_JSON),
    case("cut gzip", gzip.compress(body())[:-4], {"encoding": "gzip"}, NOT_JSON),
    case("junk after gzip", gzip.compress(body()) + b"junk", {"encoding": "gzip"}, NOT_JSON),
    case("endless gzip", gzip.compress(b"") * 50_000 + gzip.compress(body()), {"encoding": "gzip"}, NOT_JSON),
    case("zstd", body(), {"encoding": "zstd"}, UNSUPPORTED),
    case("odd UTF-16", b"{\0}", {"content_type": f"{JSON}; charset=utf-16"}, NOT_JSON),
    *(
        case(f"type {value}", body(), {"content_type": value}, UNSUPPORTED)
        for value in ("", "text/plain", "application/ld+json", f"{JSON}; charset=latin1", f"{JSON}, a/b")
    ),
    *(
        case(f"namespace {name[:12]}", body(), {"target": f"/api/memories?namespace={name}"}, INVALID)
        for name in (
            "a/b",
            "..",
            ".",
            "it's",
            "a%22",
            "a%5C",
            "a%00",
            "a*",
            "%ff",
            "n" * 256,
            "a&namespace=b",
        )
    ),
    case("namespace of the body", body(namespace="../up"), {"target": "/api/memories"}, INVALID),
]
ACCEPTED = [
    case("at the limit", of_size(102_400), {}),
    case("gzip", gzip.compress(of_size(102_400)), {"encoding": "GZIP"}),
    case("deflate", zlib.compress(body()), {"encoding": "deflate"}),
    case("BOM", codecs.BOM_UTF8 + body(), {}),
    case("invalid UTF-8", body(key="/X").replace(b"X", b"\xff\xe2\x82"), {}),
    case("the last duplicate", b'{"key":7,' + body()[1:], {}),
    case("NUL and a pair", body(key="/\0", content="\N{DUCK}"), {}),
    case("unknown fields", body(id="\ud83d", extra=[2**63], namespace="../ignored"), {}),
    *(
        case(codec, body().decode().encode(codec), {"content_type": f"{JSON}; charset={charset}"})
        for codec, charset in [("utf-16", "utf-16"), ("utf-16-be", "utf-16"), ("utf-16-le", '"UTF-16LE"')]
    ),
    *(
        case(value, body(), {"content_type": value})
        for value in ("Application/JSON", f"{JSON};", f"{JSON}; charset*=a; charset*0=b")
    ),
    *(
        case(f"attributes are {value!r}", body(attributes=value), {})
        for value in (None, "", 0, False, {}, {"n": 2**62}, {"n": 2**65}, {"a": {"X": 1}, "b": {"x": 1}})
    ),
]


@pytest.mark.parametrize(("raw", "options", "expected"), REFUSED)
def test_a_write_that_would_hurt_is_refused(raw, options, expected):
    with pytest.raises(Refusal) as refused:
        parse(raw, **options)

    assert (refused.value.status, refused.value.code) == expected


def stored_and_served(root, raw, **head):
    brain, host = Brain(root), {"Host": "localhost"}
    created = brain.handle(Request("POST", TARGET, host | headers(**head), raw))
    assert created.status == 201
    served = brain.handle(Request("GET", f"/api/memories/{created.json()['id']}?namespace=h3", host))
    assert served.status == 200
    return created.json()["key"], created.json()["content"]


@pytest.mark.parametrize(("raw", "options"), ACCEPTED)
def test_what_duckbrain_can_serve_is_accepted_and_read_as_it_does(tmp_path, raw, options):
    write = parse(raw, **options)

    assert (write.key, write.content) == stored_and_served(tmp_path, raw, **options)


@pytest.mark.parametrize("attributes", BLINDING)
def test_without_the_guard_attributes_that_blind_august_pass(attributes):
    assert parse(body(attributes=attributes), guard=False).key == "/k"


def test_without_the_guard_a_lone_surrogate_is_still_refused():
    with pytest.raises(Refusal, match="lone surrogate"):
        parse(body(attributes={"a": "\ud83d"}), guard=False)


@pytest.mark.parametrize(
    ("parameters", "codec"),
    [
        ('charset="utf-16"junk', "utf-16"),
        (r'charset="utf\-8"', "utf-8"),
        (r'a="x\";charset=utf-16;"', "utf-8"),
    ],
)
def test_a_quoted_parameter_is_read_as_duckbrain_reads_it(parameters, codec):
    assert parse(body().decode().encode(codec), content_type=f"{JSON}; {parameters}").key == "/k"


@pytest.mark.parametrize("head", [{"content_type": f"{JSON}\xa0"}, {"encoding": "identity\x85"}])
def test_only_the_white_space_of_http_is_ignored_in_a_header(head):
    with pytest.raises(Refusal) as refused:
        parse(**head)

    assert (refused.value.status, refused.value.code) == UNSUPPORTED


def test_gzip_members_are_joined_and_padding_ignored():
    assert parse(gzip.compress(body()[:9]) + gzip.compress(body()[9:]) + b"\0\0", encoding="gzip").key == "/k"


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("namespace=h3", ("h3", None)),
        ("x=1&n%61mespace=caf%C3%A9+2", ("café 2", None)),
        ("namespace=", ("", "body")),
        ("Namespace=h3", ("", "body")),
    ],
)
def test_the_namespace_is_read_as_duckbrain_reads_it(query, expected):
    write = parse(body(namespace="body"), target=f"/api/memories?{query}")

    assert (write.namespace, write.body_namespace) == expected


def test_a_write_is_known_by_the_paths_that_duckbrain_routes():
    assert all(is_write("POST", path) for path in ("/api/memories", "/API/Memories//"))
    assert not any(
        is_write("POST", path) for path in ("//api/memories", "/api/%6demories", "/api/memories/x")
    )
    assert not is_write("PUT", "/api/memories")


NAMES = st.text("aAb\ud83d", max_size=2)
VALUES = st.recursive(
    st.none() | st.booleans() | NAMES | st.sampled_from([0, 1.5, 2**53, 2**63, 2**64]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=5,
)


@given(key=NAMES, attributes=VALUES | st.dictionaries(NAMES, VALUES, max_size=3))
def test_whatever_passes_the_guard_can_be_read_back(tmp_path_factory, key, attributes):
    raw = body(key=f"/{key}", attributes=attributes)
    with suppress(Refusal):
        write = parse(raw)
        assert (write.key, write.content) == stored_and_served(tmp_path_factory.mktemp("brain"), raw)


@given(
    raw=st.binary(max_size=40) | st.just(body()),
    parameters=st.lists(st.sampled_from([*';=*0" \0\udce9', "charset", "utf-16", "utf-32"])).map("".join),
    encoding=st.sampled_from(["", "gzip", "deflate"]),
)
def test_any_bytes_and_headers_give_a_write_or_a_refusal(raw, parameters, encoding):
    with suppress(Refusal):
        assert parse(raw, content_type=f"{JSON};{parameters}", encoding=encoding).key == "/k"

"""`init` describes a fleet from the evidence, in a file that the other commands take as it is."""

import tomllib

import pytest

from proxy.cli import logs
from proxy.reconcile.init import discover, find_repositories
from proxy.server import run as server
from proxy.testing import Fault
from tests.behaviour.reconcile.helpers import event, repo, run, run_id
from tests.behaviour.reconcile.test_by_time import at, row

TICKS = range(11, 21)


@pytest.fixture
def seed(brain):
    def seed(namespace, keys, ticks=TICKS, but=()):
        for tick in ticks:
            if tick not in but:
                brain.seed(namespace, keys.format(tick), "a narration")

    return seed


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


@pytest.fixture
def init(operator, src):
    async def init(*flags, status=0, **options):
        result = await operator.bare("init", src, "--api", operator.api, *flags, **options)
        assert result.exit_code == status, result.output
        result.projects = {each.pop("name"): each for each in tomllib.loads(result.stdout).get("project", [])}
        return result

    return init


async def test_init_then_apply_fills_exactly_the_gaps_of_a_mixed_fleet(
    operator, brain, init, seed, src, tmp_path, monkeypatch
):
    repo(src / "get-h3/h3", *TICKS, namespace="h3", ticks_total=20)
    seed("h3", "/project/h3/tick/{}", TICKS[:5], but=[12])
    seed("h3", "/tick/{}", TICKS[5:])
    seed("h3", "/tick/{}/supplement", TICKS[1:7])
    repo(src / "get-h3/shim", *TICKS, project="H3 Shim", namespace="h3", ticks_total=20)
    seed("h3", "/project/h3-shim/tick/{}", but=[13])
    repo(src / "SpecLang", *TICKS)
    seed("speclang", "/ticks/{}", but=[14])
    seed("speclang", "/issues/{}", range(1, 40))
    repo(src / "sdk", *TICKS, namespace="H3 Go SDK", ticks_total=20)
    seed("h3", "/projects/sdk/audit/{:03d}", but=[15])
    repo(src / "checkout", *(event(tick, {"summary": f"see /project/warpfs/tick/{tick}"}) for tick in TICKS))
    seed("warpfs", "/project/warpfs/tick/{}", but=[16])
    repo(src / "garden", 1, 2, 3, 4, *map(run, range(1, 5)))
    seed("garden", "/tick/{}", (1, 2, 3))
    seed("garden", "/runs/{}", map(run_id, (1, 3, 4)))
    repo(src / "helix", *(row(tick, 7 * tick) for tick in TICKS))
    for tick in TICKS:
        brain.seed("helix", "/project/helix/status", "text", timestamp=at(7 * tick).isoformat())
    config = tmp_path / "fleet.toml"

    assert "Settled 7 of 7 projects" in (await init("--output", config)).stderr
    assert [seen for seen in brain.requests if seen.method != "GET"] == []
    assert 'accept = ["/project/h3/tick/{tick}@11-15"]' in config.read_text()
    assert "# 9 of 10 ticks under /ticks/{tick}\n" in config.read_text()

    for _ in range(2):
        result = await operator.bare("reconcile", "--apply", "--config", config, "--outbox", operator.outbox)
        assert result.report["verdict"] == "VERIFIED"
    assert {(seen.query["namespace"], seen.body.split(b'"')[3].decode()) for seen in brain.posts} == {
        *(("h3", key) for key in ("/tick/12", "/project/h3-shim/tick/13", "/projects/sdk/audit/015")),
        *(("garden", key) for key in ("/tick/4", f"/runs/{run_id(2)}")),
        ("speclang", "/ticks/14"),
        ("warpfs", "/project/warpfs/tick/16"),
    }
    assert len(brain.posts) == 7

    async def serve(settings, **_):
        started.append(settings)

    started = []
    monkeypatch.setattr(server, "serve", serve)
    monkeypatch.setattr(logs, "configure_logs", lambda: None)
    await operator.bare("serve", "--config", config)
    assert (str(started[0].upstream), len(started[0].watches)) == (brain.url, 7)


@pytest.mark.parametrize("admin_token", [None, "token"])
async def test_a_proxy_names_its_upstream_unless_its_status_is_closed(
    operator, idle_rig, brain, init, seed, src, admin_token
):
    repo(src / "h3", *TICKS)
    seed("h3", "/tick/{}")
    await idle_rig.start(admin_token=admin_token)
    operator.api = idle_rig.url

    text = (await init()).stdout

    assert tomllib.loads(text).get("upstream") == (None if admin_token else brain.url)
    assert ("add `upstream`" in text) == bool(admin_token)


async def test_a_wrong_header_does_not_lead_to_anothers_keys(init, seed, src):
    repo(src / "hilo", *TICKS, namespace="h3")
    seed("h3", "/tick/{}")
    seed("hilo", "/ticks/{}")

    assert (await init()).projects["hilo"]["namespace"] == "hilo"


async def test_a_sibling_with_its_name_anywhere_in_its_keys_is_told_from_its_host(init, seed, src):
    for name, keys, gap in (("h3", "/tick/{}", [12, 13]), ("shim", "/shim/tick/{}", [14])):
        repo(src / name, *TICKS, namespace="h3")
        seed("h3", keys, but=gap)

    found = {
        name: (each["key_template"], each.get("accept")) for name, each in (await init()).projects.items()
    }

    assert found == {"h3": ("/tick/{tick}", None), "shim": ("/shim/tick/{tick}", None)}


async def test_a_project_is_not_settled_while_some_of_its_narrations_may_lie_elsewhere(init, seed, src):
    repo(src / "h3", *TICKS)
    seed("h3", "/tick/{}", TICKS[4:])
    seed("h3", "/log/2026-08-01/{}", TICKS[:4])

    assert "whether /log/*/{tick} holds the narrations" in (await init(status=3)).stdout


async def test_families_that_still_alternate_stay_open(init, seed, src):
    repo(src / "h3", *TICKS)
    seed("h3", "/tick/{}", TICKS[1::2])
    seed("h3", "/project/h3/tick/{}", TICKS[::2])

    assert (await init()).projects["h3"]["accept"] == ["/project/h3/tick/{tick}@11-"]


async def test_what_cannot_be_settled_is_commented_out_with_the_reason(init, seed, src, brain):
    for name in ("h3", "absent", "sparse", "other", "torn", "a/twin", "b/twin", "evil\n[[project]]\x1b"):
        repo(src / name, *TICKS)
    repo(src / "guest", *TICKS, namespace="h3")
    repo(src / "empty")
    for namespace in ("h3", "twin", "torn"):
        seed(namespace, "/tick/{}")
    seed("sparse", "/tick/{}", TICKS[:3])
    seed("other", "/project/sibling/tick/{}")
    brain.tear("torn")

    result = await init()

    assert (list(result.projects), "\x1b" in result.output) == (["h3"], False)
    for reason in (
        "DuckBrain has no namespace 'absent'",
        "fit best, /tick/{tick}, cover only 3 of 10 ticks",
        "/project/sibling/tick/{tick} covers 10 of 10 ticks, but nothing shows that it is this project's",
        "'torn' cannot be read",
        "those keys fit 'h3' at least as well",
        "those keys fit 'b-twin' at least as well",
        "yields no tick: it is empty",
    ):
        assert reason in result.stdout


async def test_odd_paths_survive_and_a_repository_is_found_once(operator, init, seed, src, tmp_path):
    repo(src / 'a "b" \\ é' / "h3", *TICKS)
    (src / "loop").symlink_to(src)
    seed("h3", "/tick/{}")

    assert [each["repo"] for each in (await init()).projects.values()] == [str(src / 'a "b" \\ é' / "h3")]


async def test_each_step_is_told_as_progress(src):
    for name in ("a", "b"):
        repo(src / name)
    steps = []

    await discover(find_repositories([src], progress=steps.append), reads=None, progress=steps.append)

    assert steps[-3:] == ["searching: 2 ledgers in 3 folders", "1 of 2, a", "2 of 2, b"]


async def test_it_overwrites_nothing_and_says_what_it_lacks(init, seed, src, tmp_path, brain):
    src.mkdir()
    assert "no repository below" in (await init(status=2)).stderr
    repo(src / "h3", *TICKS)
    (config := tmp_path / "fleet.toml").write_text("mine")
    assert "overwrites nothing" in (await init("--output", config, status=2)).stderr
    assert "no project could be settled" in (await init(status=3)).stderr
    brain.inject(Fault.reply(401, {"error": "no"}), on="read", times=None)
    assert "--api-key-file" in (await init("--output", tmp_path / "new.toml", status=3)).stderr
    assert (config.read_text(), (tmp_path / "new.toml").exists()) == ("mine", False)


async def test_a_guest_is_found_under_its_hosts_name_and_its_folders(init, seed, src):
    repo(src / "shim", *TICKS, namespace="h3")
    seed("h3", "/tick/{}")
    seed("h3", "/project/h3-shim/tick/{}", but=[13])

    assert (await init()).projects["shim"]["key_template"] == "/project/h3-shim/tick/{tick}"


async def test_runs_may_have_been_keyed_by_the_digits_of_their_time(init, seed, src):
    repo(src / "garden", *map(run, range(1, 8)))
    seed("garden", "/tick/202610{:02}093000", (1, 2, 3))
    seed("garden", "/runs/{}", map(run_id, range(4, 8)))

    assert (await init()).projects["garden"]["accept"] == ["/tick/{tick}@1-20261003093000"]


async def test_an_output_that_cannot_be_written_is_named(init, seed, src):
    repo(src / "h3", *TICKS)
    seed("h3", "/tick/{}")

    assert "cannot write" in (await init("--output", src / ("x" * 300), status=2)).stderr

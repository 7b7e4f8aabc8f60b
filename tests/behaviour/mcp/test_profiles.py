"""Each session of the bridge has its own selection of November's profiles."""

import pytest

from tests.behaviour.mcp.calls import output, refusal, request, send, tool_call, tool_names

LIST = request("tools/list", "list")


@pytest.fixture
def generation():
    return "november"


@pytest.fixture(autouse=True)
async def _profile(rig):
    directives = [{"tool": "forget", "visibility": "hidden"}]
    await send(rig, tool_call("create_profile", {"name": "safe", "owner": "me", "directives": directives}))


def select(*names):
    return tool_call("select_profiles", {"profiles": list(names)})


async def sees_forget(bridge):
    return "forget" in tool_names(await bridge.ask(LIST))


@pytest.mark.parametrize("is_served", [False, True])
async def test_a_selection_holds_for_its_session_alone_also_in_an_outage(rig, brain, bridges, is_served):
    if not is_served:
        await rig.stop()
    one, other = bridges(), bridges()
    assert await sees_forget(other)
    one.send(select("safe", "unheard of"), LIST)
    notice, selected, listed = [await one.receive() for _ in range(3)]

    assert notice["method"] == "notifications/tools/list_changed"
    assert output(selected)["preview"] == {
        "visibleTools": tool_names(listed),
        "hiddenTools": ["forget"],
        "unknownProfiles": ["unheard of"],
    }
    assert output(await one.ask(tool_call("list_profiles", {})))["activeSelection"] == ["safe", "unheard of"]
    assert not any(b"select_profiles" in seen.body for seen in brain.requests)
    await brain.stop()
    assert "connection refused" in refusal(await one.ask(select()))
    assert (await sees_forget(one), await sees_forget(other)) == (False, True)


async def test_a_selection_over_http_reaches_no_session_and_an_empty_one_shows_all_tools(rig, bridges):
    bridge = bridges()
    await send(rig, select("safe"))
    assert "forget" not in tool_names((await send(rig, LIST)).json)
    assert await sees_forget(bridge)

    for call, is_seen in ((select("safe"), False), (select(), True)):
        await bridge.ask(call)
        assert output(await bridge.receive())["success"]
        assert await sees_forget(bridge) == is_seen
    assert output(await bridge.ask(tool_call("list_profiles", {})))["activeSelection"] == []


async def test_names_that_cannot_be_sent_select_nothing(bridges):
    bridge = bridges()
    for names in ("safe", [5], ["safe,other"], ["safe\r\nX: y"], [" safe"], [""], ["safe", "é"]):
        assert "Nothing is selected" in refusal(
            await bridge.ask(tool_call("select_profiles", {"profiles": names}))
        )
    assert await sees_forget(bridge)


@pytest.mark.parametrize("generation", ["august"])
async def test_august_has_none(bridges):
    assert "has no profiles" in refusal(await bridges().ask(select("safe")))

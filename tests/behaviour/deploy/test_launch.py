"""Which user the image's command becomes when it is started as root."""

import os

import pytest

from docker.launch import leave_root

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to other users")


@pytest.fixture
def volume(tmp_path):
    """As the image's own user has left it."""
    file = tmp_path / "volume/outbox.db.repairs/file"
    file.parent.mkdir(parents=True)
    file.touch()
    for each in (file, *file.parents[:2]):
        os.chown(each, 10001, 10001)
    return tmp_path / "volume"


@pytest.fixture
def start(tmp_path, volume, monkeypatch):
    """Gives the groups, the group and the user that it takes, in that order, since the last ends root."""
    taken = []
    monkeypatch.setattr(os, "getgroups", lambda: [0, 77])
    for name in ("setgroups", "setgid", "setuid"):
        monkeypatch.setattr(os, name, taken.append)

    def start(owners, *, is_serve=True):
        for folder, owner in zip(("store", "store/namespaces"), owners, strict=False):
            (tmp_path / folder).mkdir()
            os.chown(tmp_path / folder, *owner)
        leave_root(volume, str(tmp_path / "store"), is_serve=is_serve)
        return taken

    return start


def owners_in(folder):
    return {(each.lstat().st_uid, each.lstat().st_gid) for each in (folder, *folder.rglob("*"))}


@pytest.mark.parametrize(
    ("owners", "user", "group"),
    [
        pytest.param([(0, 0), (1234, 50)], 1234, 50, id="that of namespaces"),
        pytest.param([(1234, 50)], 1234, 50, id="namespaces is lost"),
        pytest.param([(1234, 0)], 1234, 10001, id="never root's group"),
        pytest.param([(0, 0), (0, 0)], 10001, 10001, id="never root"),
        pytest.param([], 10001, 10001, id="no store"),
    ],
)
def test_serve_becomes_the_stores_owner_and_takes_the_outbox_along(start, volume, owners, user, group):
    assert start(owners) == [[77], group, user]
    assert owners_in(volume) == {(user, group)}


def test_another_command_leaves_the_outbox_to_the_running_proxy(start, volume):
    assert start([(1234, 50)], is_serve=False) == [[77], 10001, 10001]
    assert owners_in(volume) == {(10001, 10001)}


def test_no_link_leads_root_out_of_the_volume(start, volume, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").touch()
    (volume / "to a folder").symlink_to(outside)
    (volume / "to a file").symlink_to(outside / "file")
    start([(1234, 50)])

    assert (owners_in(volume), owners_in(outside)) == ({(1234, 50)}, {(0, 0)})

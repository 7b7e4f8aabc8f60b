#!/opt/duckbrain-proxy/bin/python3 -I
"""The image's `duckbrain-proxy`. If it is started as root, it becomes another user before it does anything.

DuckBrain and the proxy must each write to files that the other has made, so they must be one user. Compose
cannot look that user up. So it starts the container as root, and `serve` becomes the store's owner and takes
the outbox along. Any other command, as under `docker exec`, becomes the outbox's owner.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

VOLUME = Path("/var/lib/duckbrain-proxy")
IMAGES_USER = 10001


def owner_of(*folders: Path) -> tuple[int, int]:
    """The user and group of the first one that exists and is not root's."""
    for folder in folders:
        with suppress(OSError):
            if (found := folder.stat()).st_uid:
                return found.st_uid, found.st_gid or IMAGES_USER
    return IMAGES_USER, IMAGES_USER


def hand_over(volume: Path, user: int, group: int) -> None:
    """Follows no link, since the proxy may have made one."""
    for _, folders, files, descriptor in os.fwalk(volume):
        for name in (".", *folders, *files):
            with suppress(FileNotFoundError):  # SQLite removes its files when a command ends
                os.chown(name, user, group, dir_fd=descriptor, follow_symlinks=False)


def leave_root(volume: Path, store: str, *, is_serve: bool) -> None:
    """For good, and with all of root's capabilities. Raises `OSError`."""
    stores = [Path(store, "namespaces"), Path(store)] if store and is_serve else []
    user, group = owner_of(*stores, volume)
    if is_serve:
        hand_over(volume, user, group)
    os.setgroups([each for each in os.getgroups() if each])  # one may be that of DuckBrain's socket
    os.setgid(group)
    os.setuid(user)


def main() -> None:
    if os.getpid() == 1:  # which misses a signal that it has no handler for, as while `serve` starts
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    if os.geteuid() == 0:
        try:
            leave_root(
                VOLUME, os.environ.get("DUCKBRAIN_PROXY_STORE", ""), is_serve=sys.argv[1:2] == ["serve"]
            )
        except OSError as error:
            sys.exit(
                f"cannot change from root to the store's owner: {error}; "
                "give the container the capabilities in compose.yaml, or another user"
            )
        # Until an exec, the kernel hides this process's sockets from the health check.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"HOME": "/"})
    from proxy import cli

    cli.main()


if __name__ == "__main__":
    main()

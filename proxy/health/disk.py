"""`doctor`'s checks of the place where the outbox lies, or will lie once `serve` has made it.

They look at permissions, free space, the kind of file system and the disk. None of them opens the outbox.
"""

import os
import re
import shlex
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from outbox.files import beside, has_room
from proxy.health.report import CheckResult, fault, ok, skipped, warning

GIVE_STORE = "give --store the folder that holds DuckBrain's namespaces/"
NO_STORE = f"DuckBrain's store was not found; {GIVE_STORE}"
MOUNTS = Path("/proc/self/mountinfo")
DEVICES = Path("/sys/dev/block")
_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
_ON_THE_NETWORK = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "9p", "afs", "ceph", "lustre", "vboxsf", "davfs"),
    *("glusterfs", "sshfs", "s3fs", "rclone", "gcsfuse", "ceph-fuse", "juicefs"),
}
_PRIVATE = ("", "-wal", "-shm", ".key")
_LOCKS = (".lock", ".driver")
_MOVE = "Stop the proxy, move the outbox's whole folder to a local disk, and correct the outbox setting."


def check_disk(
    outbox: Path, api_key_files: Iterable[Path], stores: Iterable[Path], *, may_grow_by: int
) -> list[CheckResult]:
    return [
        *_check_permissions(outbox, api_key_files),
        _check_space(outbox, may_grow_by=may_grow_by),
        _check_file_system(outbox),
        check_apart(outbox, stores),
    ]


def _nearest_folder(outbox: Path) -> Path:
    """The outbox's folder or, if that is yet to be made, the one that it will be made in."""
    return next(folder for folder in beside(outbox, "").parents if os.path.exists(folder))  # noqa: PTH110


def _check_permissions(outbox: Path, api_key_files: Iterable[Path]) -> list[CheckResult]:
    results = list(_outbox_permissions(outbox))
    for path in api_key_files:
        if (mode := _file_mode(path)) and mode & 0o077:
            what = f"the API key file {path} is open to other users (mode {mode:03o})"
            results.append(warning("permissions", what, _chmod("600", path)))
    return results or [ok("permissions", "this user can write the outbox, and no other can read it")]


def _outbox_permissions(outbox: Path) -> Iterator[CheckResult]:
    folder = _nearest_folder(outbox)
    fix = "Run this as the proxy's user. If you already do, chown it to that user, and mount it writable."
    if not os.path.isdir(folder):  # noqa: PTH112
        yield fault("permissions", f"{folder} is not a folder", "Give --outbox another path.")
    elif not os.access(folder, os.W_OK | os.X_OK):
        yield fault("permissions", f"this user cannot write to {folder}", fix)
    elif folder.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
        yield warning("permissions", f"any user can replace the files in {folder}", _chmod("o-w", folder))
    for suffix in (*_PRIVATE, *_LOCKS):
        path = beside(outbox, suffix)
        if (mode := _file_mode(path)) is None:
            continue
        if not os.access(path, os.R_OK if suffix == ".key" else os.R_OK | os.W_OK):
            yield fault("permissions", f"this user cannot use {path}", fix)
        elif mode & 0o077 and suffix in _PRIVATE:
            what = f"{path} is open to other users (mode {mode:03o})"
            yield fault("permissions", what, _chmod("600", path))


def _file_mode(path: Path) -> int | None:
    try:
        mode = path.stat().st_mode
    except OSError:  # it is not there, or its folder has a result of its own
        return None
    return stat.S_IMODE(mode) if stat.S_ISREG(mode) else None


def _chmod(mode: str, path: Path) -> str:
    return f"Run `chmod {mode} {shlex.quote(str(path))}`."


def _check_space(outbox: Path, *, may_grow_by: int) -> CheckResult:
    folder = _nearest_folder(outbox)
    try:
        disk = shutil.disk_usage(folder)
    except OSError as error:
        return skipped("space", f"{folder}: {error.strerror}")
    free = f"{disk.free / 2**20:,.0f} MiB are free"
    if not disk.total:
        return skipped("space", "the file system does not tell its size")
    if not has_room(folder / outbox.name):
        fix = "Free some space, but delete none of the outbox's files. The proxy then carries on."
        return fault("space", f"the disk of {folder} is full, so new writes are refused", fix)
    if disk.free < may_grow_by:
        what = f"{free}, and the outbox may grow by {may_grow_by / 2**20:,.0f} MiB"
        return warning("space", what, "Free some space, or lower the proxy's max_size setting.")
    return ok("space", free)


def _check_file_system(outbox: Path) -> CheckResult:
    try:
        kind = _file_system(_nearest_folder(outbox), os.fsdecode(MOUNTS.read_bytes()))
    except OSError:
        kind = None
    if kind is None:
        return skipped("file-system", f"{MOUNTS} does not tell")
    if kind in _IN_MEMORY:
        return fault("file-system", f"{kind} is in memory, so a reboot loses every undelivered write", _MOVE)
    if kind.removeprefix("fuse.") in _ON_THE_NETWORK:
        return fault(
            "file-system", f"{kind} is a network file system, on which SQLite can corrupt the outbox", _MOVE
        )
    if kind == "overlay":
        what = "overlay is a container's own layer, which is removed with the container"
        return warning("file-system", what, "Keep the outbox on a volume.")
    if kind.startswith("fuse") or kind == "virtiofs":
        return warning(
            "file-system", f"{kind} may ignore the syncs and locks that keep the outbox safe", _MOVE
        )
    return ok("file-system", kind)


def check_apart(outbox: Path, stores: Iterable[Path]) -> CheckResult:
    """The outbox and the store are each other's copy, which one disk's failure must not take together."""
    found = sorted({store for store in stores if os.path.isdir(store)})  # noqa: PTH112
    if not found:
        return skipped("disk", NO_STORE)
    own = _disks(_nearest_folder(outbox).stat().st_dev)
    for store in found:
        if own & _disks(store.stat().st_dev):
            what = f"the outbox and DuckBrain's store {store} are on one disk, so its failure loses both"
            return warning("disk", what, _MOVE.replace("a local disk", "another local disk"))
    return ok("disk", "the outbox and DuckBrain's store are on different devices")


def _disks(device: int) -> set[Path]:
    return _beneath(DEVICES / f"{os.major(device)}:{os.minor(device)}")


def _beneath(device: Path) -> set[Path]:
    """The whole disks under a partition, logical volume or array. Any other device stands for itself."""
    device = device.resolve()
    if os.path.exists(device / "partition"):  # noqa: PTH110
        device = device.parent
    return {disk for part in device.glob("slaves/*") for disk in _beneath(part)} or {device}


def _file_system(folder: Path, mounts: str) -> str | None:
    """The last mount that covers `folder` wins, unless an earlier one lies deeper."""
    deepest, kind = 0, None
    for line in mounts.split("\n"):
        if mount := re.match(r"(?:\S+ ){4}(\S+) .*? - (\S+)", line, re.ASCII):
            point = Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), mount[1]))
            if folder.is_relative_to(point) and len(point.parts) >= deepest:
                deepest, kind = len(point.parts), mount[2]
    return kind

"""Copies the registration of namespaces out of DuckBrain's config, and puts it back with a lost namespace.

Without it August serves a namespace, but neither lists it nor switches to it, and a call that names no
namespace goes to another. Its own route can't mend that: it refuses a namespace whose folder exists, as after
any write. It reads its config anew for each request, so a change to the file holds at once.

Only names are copied. Paths would lead astray once the store has moved, and the rest can hold secrets, and
may have been changed on purpose. Blocking code.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from outbox.records import StoreLoss
from proxy.duckbrain.files import StoreError
from proxy.duckbrain.rpc import as_object
from proxy.duckbrain.write import DEFAULT_NAMESPACE
from proxy.recovery import store

# The outbox's setting that holds the copy.
REGISTRATION = "registration"
CONFIG = "duckbrain.config.json"
_PATHS, _ACTIVE, _ROOT = "namespaceMappings", "defaultNamespace", "namespacesPath"
_TRIES = 10


def copy_of(root: Path, kept: str | None, losses: Mapping[str, str | None]) -> str | None:
    """The copy, brought up to date. A namespace that is lost, or not in the store, stays registered in it.

    `losses` has each namespace that should hold records, with its `StoreLoss` if it has one.
    """
    with suppress(OSError, StoreError):
        if (config := _read(root.parent / CONFIG)) is not None and _describes(config, root):
            earlier, paths = json.loads(kept or "{}"), as_object(config.get(_PATHS))
            owed = [
                name
                for name in earlier.get(_PATHS, ())
                if name not in paths and name in losses and (losses[name] or not (root / name).is_dir())
            ]
            # One that has vanished alone was more likely given up than lost along with the config.
            is_owed = (active := earlier.get(_ACTIVE)) in owed and losses[active] != StoreLoss.ALONE
            if not is_owed or _is_chosen(config, root):
                active = _active(config)
            return json.dumps({_PATHS: [*paths, *owed], _ACTIVE: active, _ROOT: root.name})
    return kept


def put_back(folder: Path, kept: str, mode: int | None) -> bool:
    """Gives whether it has registered the namespace, whose folder had `mode`. Raises `StoreError`."""
    copy, name, root = json.loads(kept), folder.name, folder.parent
    if not _describes(copy, root) or name not in (*copy[_PATHS], copy[_ACTIVE]):
        return False
    with store.explained(root.parent):
        path = Path(os.path.realpath(root.parent / CONFIG))  # `resolve` raises a RuntimeError for a loop
        if _restored(_read(path), copy, folder) is None:  # which needs no leave to write
            return False
        store.make_folders(path.parent, mode)
        with store.locked(path.parent) as staging:
            staging.mkdir()
            for _ in range(_TRIES):
                if (config := _restored(before := _read(path), copy, folder)) is None:
                    return False
                text = json.dumps(config, indent=2) + "\n"
                store.write(staging / CONFIG, [text.encode()], store.nearest(path))
                if _read(path) == before:  # DuckBrain takes no lock, and the sync may have been slow
                    store.move(staging / CONFIG, path)
                    return True
                (staging / CONFIG).unlink()
    raise StoreError(f"another process keeps rewriting {path}")


def _restored(config: dict[str, Any] | None, copy: dict[str, Any], folder: Path) -> dict[str, Any] | None:
    """None if the config lacks nothing of this namespace's."""
    name, root = folder.name, folder.parent
    place = str((config or {}).get(_ROOT, f"./{root.name}"))
    own = {name: str(Path(place, name))} if name in copy[_PATHS] else {}
    if config is None:
        is_as_without = not own and name == DEFAULT_NAMESPACE and root.name == "namespaces"
        return None if is_as_without else copy | {_PATHS: own, _ROOT: place}
    paths = as_object(config.get(_PATHS))
    if not own or name in paths or not _describes(config, root):
        return None
    is_active = name == copy[_ACTIVE] and not _is_chosen(config, root)
    return config | {_PATHS: paths | own} | ({_ACTIVE: name} if is_active else {})


def _active(config: dict[str, Any]) -> str:
    return active if isinstance(active := config.get(_ACTIVE), str) else DEFAULT_NAMESPACE


def _is_chosen(config: dict[str, Any], root: Path) -> bool:
    """Whether somebody may be using the config's active namespace."""
    return _active(config) != DEFAULT_NAMESPACE and (root / _active(config)).is_dir()


def _describes(config: dict[str, Any], root: Path) -> bool:
    """By the folder's name alone, since a container sees the store under another path."""
    return Path(str(config.get(_ROOT, "namespaces"))).name == root.name


def _read(path: Path) -> dict[str, Any] | None:
    try:
        config = orjson.loads(path.read_bytes())  # as strict as DuckBrain, which ignores a file with a BOM
    except FileNotFoundError:
        return None
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise StoreError(f"{path} is not a JSON object")
    return config

"""SIGHUP: a running proxy takes up its projects, key files and notification targets anew."""

import asyncio
import os
from collections.abc import Iterator
from functools import partial

import structlog

from outbox.edits import Edits
from outbox.errors import OutboxError
from outbox.store import Outbox
from outbox.troubles import Troubles
from proxy.health.findings import Finding, FindingCode
from proxy.health.serving import keep_turned_off
from proxy.notify.monitor import Monitor
from proxy.recovery.periodic import Rounds
from proxy.server.settings import BadSettings, Settings
from proxy.watch.watcher import Watchers

log = structlog.get_logger()

_RELOADED = ("watches", "notify", "checking", "invocation")


class Reloader:
    def __init__(
        self, settings: Settings, outbox: Outbox, watchers: Watchers, monitor: Monitor, rounds: Rounds
    ) -> None:
        self._settings = settings
        self._outbox = outbox
        self._watchers = watchers
        self._monitor = monitor
        self._rounds = rounds
        self._keys = settings.source.keys

    async def run(self, asked: asyncio.Event) -> None:
        """Runs for ever. Signals that come during a reload make one more."""
        while True:
            await asked.wait()
            asked.clear()
            await self.reload()

    async def reload(self) -> None:
        try:
            # All is read and checked before anything is changed.
            read = self._settings.source.read
            await self._take(await asyncio.to_thread(read) if read else self._settings)
        except (BadSettings, OutboxError) as error:
            self._refuse(str(error))
        except Exception as error:
            log.exception("reload.failed")
            self._refuse(f"a defect in the proxy ({type(error).__name__}); see its log")

    def _check_whole(self, read: Settings) -> None:
        """A file that is being written, or that a full disk has cut short, can still be valid TOML."""
        old, keys, file = self._settings, read.source.keys, f"the config file {read.invocation.config}"
        if self._keys and not keys:
            raise BadSettings(f"{file} is empty; if that is meant, restart the proxy")
        for key, what, had, has in (
            ("project", "project", old.watches, read.watches),
            ("notify", "--notify URL", old.notify.urls, read.notify.urls),
        ):
            if had and not has and key not in keys:
                raise BadSettings(f"{file} has no {what} left; if that is meant, write `{key} = []` in it")

    async def _take(self, read: Settings) -> None:
        self._check_whole(read)
        old, new = (
            self._settings,
            self._settings._replace(**{name: getattr(read, name) for name in _RELOADED}),
        )
        await self._outbox.write(partial(keep_for_diagnosis, settings=new))
        await self._watchers.replace(new.watches)
        self._monitor.configure(new.notify)
        if (new.checking, new.watches) != (old.checking, old.watches):  # it would start its round over
            await self._rounds.configure(new.checking, new.checking_of_projects())
        self._settings, self._keys = new, read.source.keys
        self._monitor.withdraw(FindingCode.RELOAD_REFUSED)
        self._monitor.withdraw(FindingCode.RESTART_NEEDED)
        if ignored := ", ".join(_differences(new, read)):
            what, cause = f"a reload cannot change {ignored}", "these settings are read only at the start"
            self._monitor.report(Finding(what, cause, "Restart the proxy.", FindingCode.RESTART_NEEDED))
        log.info("reload.done", watched=len(new.watches), needs_restart=ignored or None)

    def _refuse(self, cause: str) -> None:
        log.error("reload.refused", cause=cause)
        advice = f"Mend the cause, and run `kill -HUP {os.getpid()}`."
        what = "a reload was refused, so the proxy runs on with its earlier settings"
        self._monitor.report(Finding(what, cause, advice, FindingCode.RELOAD_REFUSED))


def _differences(ours: Settings, theirs: Settings) -> Iterator[str]:
    one, other = (each._asdict() | each.policy._asdict() | each.bounds._asdict() for each in (ours, theirs))
    return (name for name in one if one[name] != other[name] and name not in ("policy", "bounds"))


def keep_for_diagnosis(edits: Edits, settings: Settings) -> None:
    """What it must know of the settings, also in another process."""
    invocation = settings.invocation._replace(
        upstream_host=settings.upstream_host, listen=str(settings.listen)
    )
    edits.keep_setting("invocation", invocation.to_json())
    keep_turned_off(edits, settings.turned_off())
    projects = [each.project for each in settings.watches]
    Troubles(edits).keep_families(
        [(each.namespace, one.head, one.tail) for each in projects for one in each.key_policy().accepted]
        + [(each.namespace, each.key_prefix, "") for each in projects if each.key_prefix]
    )

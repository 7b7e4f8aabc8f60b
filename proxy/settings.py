"""Every setting, in one table, and `load`, which says what each of them is for this run.

The flags, the variables, the config file's keys, its `[[project]]` tables and the help all come from
`SETTINGS`. The commands and the Python API read them through one `Config`, so they agree on the outbox, the
address and the key.

What always holds:

- A flag outranks a project's table, which outranks a variable, which outranks the top of the file. The table
  stands above the variable because H3_EVENTS may be set for another project.
- Nobody asked for the default config file, so what it says of its DuckBrain counts only in a run that is
  about that DuckBrain. `load` leaves it out of any other. A file that is named counts whole.
- Whatever is wrong raises `BadSettings`, whose message says where the value stands and repeats no secret.
- This module is light to import, as `status` needs it.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from outbox.entry import Code, Headers
from outbox.files import OutboxError, has_server
from outbox.reader import read_only
from outbox.retention import Bounds
from proxy import inputs
from proxy.duckbrain.address import Address, is_same_server, outbox_identity, parse_address
from proxy.engine.interface import Policy, served_with
from proxy.health.findings import Invocation, Notify, Protection
from proxy.inputs import Endpoint, Kind
from proxy.reconcile.keys import KeysShared
from proxy.reconcile.project import WRONG_KEY, Project, Watch, as_fleet, ledger_of
from proxy.recovery.settings import Checking

LARGEST_CONFIG = 4 * 2**20
KEY_VARIABLE = "DUCKBRAIN_API_KEY"
_USUAL_EVENTS = "~/h3/events.jsonl"
# Seconds that `api` has to say whose proxy it is.
_PATIENCE = 10.0


class BadSettings(ValueError):
    """The message names the place and the cause."""


# What a running proxy and a command are told.


@dataclass(frozen=True)
class Provenance:
    """Where settings came from, which has no part in whether they are equal."""

    # Reads them again. Blocking code, which raises `BadSettings`.
    read: "Callable[[], Settings] | None" = field(default=None, compare=False)
    # Those at the top level of the config file.
    keys: frozenset[str] = field(default=frozenset(), compare=False)


class Settings(NamedTuple):
    outbox: Path
    upstream: Address = Address("http", "127.0.0.1:3000")
    listen: Endpoint = Endpoint("127.0.0.1", 8765)
    policy: Policy = Policy()
    bounds: Bounds = Bounds()
    # The `Host` that DuckBrain is sent, if not its address's.
    upstream_host: str | None = None
    # The names, beside the loopback ones, that callers may use for the proxy.
    allowed_hosts: tuple[str, ...] = ()
    # Whether unfinished entries may go to another upstream than they were recorded for.
    rebind: bool = False
    # How long a stop waits for POSTs in flight. Well inside the 10 s that container engines allow.
    stop_grace: float = 5.0
    watches: tuple[Watch, ...] = ()
    # With one, the page asks for it and shows content. Without, it is for loopback and shows none.
    admin_token: str | None = None
    notify: Notify = Notify()
    checking: Checking = Checking()
    # For the commands that the diagnosis advises.
    invocation: Invocation = Invocation()
    source: Provenance = Provenance()
    # Any free port, so that two proxies can run on one machine. `page` finds it.
    console_listen: Endpoint = Endpoint("127.0.0.1", 0)

    def turned_off(self) -> list[Protection]:
        is_on = {
            Protection.GUARD: self.policy.guard,
            Protection.CHECKS: self.checking.interval,
            Protection.COPY: self.checking.copy,
            Protection.MESSAGES: self.notify.urls,
            Protection.HEARTBEAT: self.notify.heartbeat,
            Protection.WATCH: self.watches,
            Protection.RESTORE: self.checking.restore,
        }
        return [each for each in Protection if not is_on[each]]

    def checking_of_projects(self) -> dict[str, Checking]:
        """A watched namespace is checked with the key, the store and the bound of its first project."""
        return {
            each.project.namespace: replace(
                self.checking,
                credential=each.credential,
                store=each.project.store or self.checking.store,
                max_writes=each.max_writes,
            )
            for each in reversed(self.watches)
        }


class Access(NamedTuple):
    """How a command reaches DuckBrain, and how it delivers."""

    api: Address
    outbox: Path
    policy: Policy = Policy()
    upstream_host: str | None = None
    retries: int = 3
    wait: float = 60.0


# The table. A default stands with the code that uses it, and is spelt here as a user would type it.


class Setting(NamedTuple):
    kind: Kind
    help: str
    default: str | None = None
    # Only `--help-all` shows it.
    is_tuning: bool = False
    is_list: bool = False
    # A `[[project]]` table can give it.
    per_project: bool = False
    # A second variable, beside DUCKBRAIN_PROXY_<NAME>.
    also: str = ""


_tuning = partial(Setting, is_tuning=True)
_SERVER, _POLICY, _WATCH = Settings(Path()), Policy(), Watch(Project(""))
_ACCESS = Access(_SERVER.upstream, Path())

SETTINGS = {
    # Where things are.
    "config": Setting(
        inputs.PATH, "The TOML file of settings. By default, ~/.config/duckbrain-proxy/config.toml."
    ),
    "outbox": Setting(inputs.PATH, "The outbox file. By default, ~/.local/state/duckbrain-proxy/outbox.db."),
    "upstream": Setting(inputs.ADDRESS, "DuckBrain's URL, or unix:PATH.", str(_SERVER.upstream)),
    "upstream_host": _tuning(inputs.HOST, "The Host header for DuckBrain, if not its URL's."),
    "api": Setting(
        inputs.API,
        "The URL of the proxy or of DuckBrain. By default, the running proxy, or else `upstream`.",
        also="DUCKBRAIN_API",
    ),
    "api_key_file": Setting(
        inputs.PATH, f"A file that holds the API key. Without it, {KEY_VARIABLE} does.", per_project=True
    ),
    "store": Setting(
        inputs.PATH,
        "The folder that holds DuckBrain's namespaces/, if it is not found.",
        per_project=True,
        also="DUCKBRAIN_STORE",
    ),
    # Who may call.
    "listen": Setting(inputs.ENDPOINT, "Where callers reach the proxy.", str(_SERVER.listen)),
    "allowed_host": Setting(inputs.HOST, "A Host to accept beside loopback.", is_list=True),
    "admin_token": Setting(
        inputs.TOKEN,
        "Opens the page, with content, to whoever has it. Other users can read a flag: prefer the variable.",
    ),
    "console_listen": _tuning(
        inputs.ENDPOINT,
        "Where the signed-in console listens. Port 0 takes any free one.",
        str(_SERVER.console_listen),
    ),
    # Delivery.
    "deadline": _tuning(inputs.DURATION, "How long a caller waits.", f"{_POLICY.deadline:g}s"),
    "upstream_timeout": _tuning(
        inputs.DURATION,
        "How long the proxy waits for a reply from DuckBrain.",
        f"{_POLICY.upstream_timeout:g}s",
    ),
    "settle": _tuning(
        inputs.DURATION,
        "How long a POST without a reply is given to land before it counts as absent.",
        f"{_POLICY.settle:g}s",
    ),
    "max_attempts": _tuning(inputs.COUNT, "Lost POSTs that park an entry.", str(_POLICY.max_attempts)),
    "max_body": _tuning(inputs.SIZE, "The largest body, once inflated.", str(_POLICY.max_body)),
    "no_guard": _tuning(inputs.SWITCH, "Let attributes through that make an August namespace unreadable."),
    "rebind": _tuning(inputs.SWITCH, "Deliver unfinished entries to this upstream, though it has changed."),
    "retries": _tuning(inputs.COUNT, "The most POSTs for one write.", str(_ACCESS.retries)),
    "wait": _tuning(inputs.DURATION, "How long a write is waited for.", f"{_ACCESS.wait:g}s"),
    # What the outbox keeps.
    "retention": Setting(
        inputs.DURATION,
        "How long finished entries and the copies of their records are kept. "
        f"By default, entries for {_SERVER.bounds.history / 86400:g} days and live records for good.",
    ),
    "max_size": Setting(
        inputs.SIZE,
        "The size of the outbox at which finished entries are pruned, and at last writes are refused.",
        f"{_SERVER.bounds.max_size / 2**30:g}GiB",
    ),
    "no_copy": Setting(inputs.SWITCH, "Keep no copy of records that didn't pass the proxy."),
    # Noticing trouble, and telling of it.
    "notify": Setting(
        inputs.SECRET_URL,
        "Where problems are sent: an http(s) URL gets JSON, any other goes through Apprise. "
        "Other users can read a flag: prefer the variable.",
        is_list=True,
    ),
    "notify_after": _tuning(
        inputs.DURATION_OR_ZERO, "How long a problem lasts before it is sent.", f"{Notify.after / 60:g}m"
    ),
    "heartbeat": Setting(inputs.SECRET_WEB_URL, "Fetched each minute while there is no problem."),
    "verify_interval": _tuning(
        inputs.DURATION_OR_ZERO,
        "How often to check that DuckBrain still holds what was confirmed; 0 turns it off.",
        f"{Checking.interval / 60:g}m",
    ),
    "restore": Setting(inputs.SWITCH, "Restore lost records unasked, as `verify --apply` would."),
    # A project: its ledger, and which records are its narrations.
    "events": Setting(
        inputs.PATH,
        f"The ledger, or - for standard input. By default {_USUAL_EVENTS}, if it exists.",
        per_project=True,
        also="H3_EVENTS",
    ),
    "key_template": Setting(
        inputs.TEMPLATE,
        "The pattern of the keys that count and are written, such as /tick/{tick} or /runs/{run}.",
        per_project=True,
    ),
    "accept": _tuning(
        inputs.ACCEPTED, "Another pattern that counts, for all ticks or some.", is_list=True, per_project=True
    ),
    "match": _tuning(
        inputs.one_of("key", "time"),
        "What ties a record to a tick: its key, or when it was written.",
        "key",
        per_project=True,
    ),
    "key_prefix": _tuning(
        inputs.PREFIX,
        "With --match time, what the keys of the project's narrations start with.",
        per_project=True,
    ),
    "timezone": _tuning(
        inputs.ZONE,
        "The local time that the ledger mixes with UTC. --match time infers it by default.",
        per_project=True,
    ),
    "ignore_prefix": _tuning(
        inputs.PREFIX,
        "Keys that start with this look like narrations of the project, and are none.",
        is_list=True,
        per_project=True,
    ),
    "from_tick": Setting(inputs.COUNT, "Judge no earlier tick.", per_project=True),
    "strict": Setting(inputs.SWITCH, "Fail on a duplicated or store-only tick too."),
    # The watch that `serve` keeps on each project.
    "interval": _tuning(
        inputs.DURATION_OR_ZERO,
        "The pause between two rounds of a [[project]]'s watch. 0 turns it off.",
        f"{_WATCH.interval / 60:g}m",
        per_project=True,
    ),
    "grace": Setting(
        inputs.DURATION,
        "How long a gap lasts before it is overdue.",
        f"{_WATCH.grace / 60:g}m",
        per_project=True,
    ),
    "backfill": Setting(inputs.SWITCH, "Fill overdue gaps.", per_project=True),
    "max_writes": _tuning(
        inputs.LIMIT, "The most backfills in one round.", str(_WATCH.max_writes), per_project=True
    ),
    "wrong_key": Setting(
        inputs.one_of(*WRONG_KEY),
        "What to do about a narration under a key that does not count.",
        _WATCH.wrong_key,
        per_project=True,
    ),
}
OF_DELIVERY = ("deadline", "upstream_timeout", "settle", "max_attempts", "max_body", "no_guard")
OF_WATCH = ("interval", "grace", "backfill", "max_writes", "wrong_key")
# What a config file says of its DuckBrain, and of the proxy in front of that.
_OF_DUCKBRAIN = {
    *("upstream", "upstream_host", "api", "no_guard", "rebind", "restore", "notify", "heartbeat", "project"),
    *(name for name, each in SETTINGS.items() if each.per_project),
}
_OF_PROXY = {"outbox", "listen", "console_listen"}

_AT_THE_TOP = {name: each for name, each in SETTINGS.items() if name != "config"}
_IN_A_TABLE = {name: each for name, each in SETTINGS.items() if each.per_project} | {
    "namespace": Setting(inputs.NAMESPACE, "The project's namespace."),
    "name": Setting(inputs.NAME, "Its name, if that is not its namespace."),
    "repo": Setting(inputs.PATH, "Its repository, in place of `events`."),
}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def variable_of(name: str) -> str:
    return f"DUCKBRAIN_PROXY_{name.upper()}"


def default_config() -> Path:
    return Path(os.path.expanduser(_in_xdg_folder("XDG_CONFIG_HOME", "~/.config", "config.toml")))  # noqa: PTH111


def _usual_outbox() -> Path:
    text = _in_xdg_folder("XDG_STATE_HOME", "~/.local/state", "outbox.db")
    outbox: Path = _parsed(SETTINGS["outbox"], text, "the default of --outbox")
    return outbox


def _in_xdg_folder(variable: str, usual: str, file: str) -> str:
    folder = os.environ.get(variable, "")
    return f"{folder if folder.startswith('/') else usual}/duckbrain-proxy/{file}"


def outbox_secret() -> bytes | None:
    """Never a flag, which other users could read in the list of processes."""
    return os.fsencode(os.environ.get(variable_of("secret"), "")).strip() or None


def read_key(file: Path) -> Headers:
    from proxy.duckbrain.files import as_utf8

    try:
        with file.open("rb") as opened:
            key = as_utf8(opened.read(4 * inputs.LONGEST_API_KEY)).decode(errors="replace")
    except OSError as error:
        raise BadSettings(f"cannot read the key file {file}: {error.strerror}") from None
    return _credential(key, f"the key file {file}")


def _credential(key: str, where: str) -> Headers:
    try:
        return inputs.credential(key, where)
    except ValueError as error:
        raise BadSettings(str(error)) from None


@dataclass(frozen=True, repr=False)
class Config:
    """The settings of one run. `config[name]` is the value that counts."""

    # Already parsed. The arguments of the Python API are flags too.
    flags: Mapping[str, Any]
    # The config file, its content as it was written, its top level, and its projects by name.
    path: Path | None = None
    document: Mapping[str, Any] = field(default_factory=dict)
    top: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Of the project that these settings are for.
    table: Mapping[str, Any] = field(default_factory=dict)
    # The keys of the default config file that do not count, as it is about another DuckBrain, and a sentence
    # that says so.
    left_out: tuple[str, ...] = ()
    why_left_out: str = ""

    def __getitem__(self, name: str) -> Any:
        if (value := self.given(name)) is not None:
            return value
        setting, default = SETTINGS[name], SETTINGS[name].default
        if name == "outbox":
            return _usual_outbox()
        if default:
            return _parsed(setting, default, f"the default of {flag_of(name)}")
        return () if setting.is_list else False if setting.kind is inputs.SWITCH else None

    def given(self, name: str) -> Any:
        """None in place of the default."""
        for source in (self.flags, self.table):
            if name in source:
                return source[name]
        value = _from_variable(name)
        return self.top.get(name) if value is None else value

    def is_in_file(self, name: str) -> bool:
        """Whether the value that counts is the file's, so that another command needs no flag for it."""
        return name in self.top and self.top[name] == self.given(name)

    def flags_to_repeat(self, *names: str) -> list[str]:
        """What the next command needs of this run's flags, to work on the same things."""
        given = {name: self.flags.get(name) for name in names if not self.is_in_file(name)}
        if "outbox" in given and "outbox" in self.left_out:
            given["outbox"] = self["outbox"]
        given["config"] = self.given("config")
        return [word for name, value in given.items() if value for word in (flag_of(name), str(value))]

    def key_file(self) -> Path | None:
        """A program that has a key of its own is not given the one in the default config file."""
        has_own_key = os.environ.get(KEY_VARIABLE, "").strip()
        is_named = {"api_key_file"} & {*self.flags, *self.table} or _from_variable("api_key_file")
        return (
            None if has_own_key and not is_named and self.path == default_config() else self["api_key_file"]
        )

    def credential(self) -> Headers:
        """The operator's key, as a header."""
        if file := self.key_file():
            return read_key(file)
        key = os.environ.get(KEY_VARIABLE, "").strip()
        return _credential(key, KEY_VARIABLE) if key else ()

    def policy(self) -> Policy:
        return Policy(
            guard=not self["no_guard"], **{name: self[name] for name in OF_DELIVERY if name != "no_guard"}
        )

    # Addresses

    def served(self) -> "LastServe":
        return _last_serve(self["outbox"])

    def names_address(self) -> bool:
        """Whether a flag or a variable says where a command is to go."""
        return any(map(Config(self.flags).given, ("api", "upstream")))

    def upstream(self, served: "LastServe") -> Address:
        """DuckBrain's address, for all but `serve`."""
        address: Address = self["upstream"]
        if self.given("upstream") or not served.upstream:
            return address
        if not (is_same(served.upstream, address) or self._may_follow(served)):
            raise BadSettings(
                f"{self.path} has no `upstream`, so it is not known to be about {served.upstream}, which the "
                f'outbox {self["outbox"]} belongs to; add `upstream = "{served.upstream}"` to it if it is, '
                "or else its own `upstream` and `outbox`"
            )
        return served.upstream

    def _may_follow(self, served: "LastServe") -> bool:
        """Whether the outbox's DuckBrain may be given the key, the store and the projects of this file."""
        is_about_one = self.tables or self.top.keys() & _OF_DUCKBRAIN
        if not (self.path and self.given("config") and is_about_one):
            return True  # `load` has left out what a default file says of another
        # `mcp --print-config` spells out the usual outbox, so a flag for that one shows no choice.
        is_chosen = self.is_in_file("outbox") or self.flags.get("outbox") not in (None, _usual_outbox())
        return is_chosen or served.config == os.path.realpath(self.path)

    def is_for_one_duckbrain(self) -> bool:
        has_key = any("api_key_file" in each for each in (self.top, *self.tables.values()))
        return has_key or bool(self.given("upstream"))

    def fixed_upstream(self, served: "LastServe") -> Address | None:
        """For a process that runs on. None if it may follow a `serve` that is moved to another DuckBrain."""
        address = self.upstream(served)
        return address if address != served.upstream or self.is_for_one_duckbrain() else None

    def check_upstream(self, served: "LastServe") -> None:
        """Before the outbox or its proxy is left to reach DuckBrain, with this run's key and store."""
        if served.upstream and not is_same(served.upstream, named := self.upstream(served)):
            raise BadSettings(
                f"the outbox {self['outbox']} belongs to {served.upstream}, but `upstream` is {named}; "
                "give that DuckBrain an outbox of its own, or start `serve` anew if DuckBrain has moved"
            )

    def access(self) -> Access:
        """Without `api`, it leads to the running proxy, or else to DuckBrain."""
        api, host = self.flags.get("api") or self.flags.get("upstream") or self["api"], self["upstream_host"]
        if not api:
            served = self.served()
            if served.is_running:
                self.check_upstream(served)
            api = served.proxy or self.upstream(served)
            # The proxy would refuse DuckBrain's name, and sets that itself.
            host = (
                None if served.proxy else host or (served.upstream_host if api == served.upstream else None)
            )
        retries = min(self["retries"], self["max_attempts"])
        return Access(api, self["outbox"], self.policy(), host, retries, self["wait"])

    # Projects

    def of_namespace(self, namespace: str) -> "Config":
        """The settings of its first project."""
        tables = (each for each in self.tables.values() if each["namespace"] == namespace)
        return replace(self, table=next(tables, {}))

    def project(self, namespace: str, name: str | None = None) -> Project:
        if (self["match"] == "time") != bool(self["key_prefix"]):
            raise BadSettings(f"{name or namespace}: give --match time and --key-prefix together, or neither")
        usual = os.path.expanduser(_USUAL_EVENTS)  # noqa: PTH111 - neither this nor `exists` raises
        return Project(
            namespace,
            events=self["events"] or (Path(usual) if os.path.exists(usual) else None),  # noqa: PTH110
            store=self["store"],
            key_template=self["key_template"],
            accept=self["accept"],
            from_tick=self["from_tick"] or 1,
            ticks=self.flags.get("ticks") or (),
            alias=None if name == namespace else name,
            key_prefix=self["key_prefix"],
            timezone=self["timezone"],
            ignored=self["ignore_prefix"],
        )

    def chosen_projects(
        self, *, needs_ledger: bool = True, with_keys: bool = True
    ) -> list[tuple[Project, Headers]]:
        """What `--project` or `-n` picks, or else all projects in the file, each with its credential."""
        tables, flags = dict(self.tables), dict(self.flags)
        if "repo" in flags:
            if "events" in flags:
                raise BadSettings("give --events or --repo, not both")
            flags["events"] = ledger_of(flags["repo"])
        if "project" in self.left_out and ("project" in flags or "namespace" not in flags):
            raise BadSettings(f"give -n NAMESPACE, or a --config file with projects. {self.why_left_out}")
        if not (names := _chosen_names(tables, flags)):
            names = [flags["namespace"]]
            if names[0] in tables:
                raise BadSettings(f"{names[0]!r} is a project's name and not its namespace; use --project")
            tables[names[0]] = {"namespace": names[0]}
        # A ledger is one project's. Held against another's keys, it would fill them with foreign narrations.
        is_fleet = len(names) > 1
        if is_fleet and "events" in flags:
            raise BadSettings("--events and --repo are for one project; choose it with --project or -n")
        # The others are set up too, since they own their keys. The flags are not meant for them.
        own = {name: replace(self, flags={}, table=table) for name, table in tables.items()}
        own |= {name: replace(own[name], flags=flags) for name in names}
        projects, chosen = _fleet(own), []
        for name in names:
            project = projects[name]
            if is_fleet and "events" not in tables[name]:
                if needs_ledger:
                    raise BadSettings(f"the [[project]] {name!r} needs `events` or `repo`, for its ledger")
                project = project._replace(events=None)
            chosen.append((project, own[name].credential() if with_keys else ()))
        return chosen

    def check_projects(self) -> None:
        _fleet({name: replace(self, table=table) for name, table in self.tables.items()})

    def watches(self, *, with_keys: bool = True) -> tuple[Watch, ...]:
        """A process that only checks the keys of its own writes may be unable to read the key files."""
        if not self.tables:
            # --max-writes bounds --restore too.
            for name in (each for each in OF_WATCH if each != "max_writes" or not self["restore"]):
                if name in self.flags:
                    raise BadSettings(f"{flag_of(name)} needs a --config file with [[project]] tables")
        own = {}
        for name, table in self.tables.items():
            # The key and the store that `serve` is given are for the projects that have none of their own.
            flags = {key: value for key, value in self.flags.items() if key in OF_WATCH or key not in table}
            own[name] = replace(self, flags=flags, table=table)
        return tuple(
            Watch(
                # Only the table can name the ledger. A guessed one could fill the keys with foreign ticks.
                project._replace(events=self.tables[name].get("events")),
                own[name].credential() if with_keys else (),
                **{each: own[name][each] for each in OF_WATCH},
            )
            for name, project in _fleet(own).items()
            if own[name]["interval"]
        )

    # `serve`

    def notify_urls(self) -> tuple[str, ...]:
        from proxy.health.notify import targets_of

        try:
            targets_of(self["notify"])
        except ValueError as error:
            raise BadSettings(str(error)) from None
        return tuple(self["notify"])

    def for_server(self) -> Settings:
        if self["restore"] and not self["verify_interval"]:
            raise BadSettings("--restore mends what the checks find, and --verify-interval 0 turns them off")
        invocation = self._invocation()
        return Settings(
            self["outbox"],
            upstream=self["upstream"],
            listen=self["listen"],
            policy=self.policy(),
            bounds=Bounds(self["retention"], self["max_size"]),
            upstream_host=self["upstream_host"],
            allowed_hosts=self["allowed_host"],
            rebind=self["rebind"],
            watches=self.watches(),
            admin_token=self["admin_token"],
            console_listen=self["console_listen"],
            notify=Notify(self.notify_urls(), self["notify_after"], self["heartbeat"]),
            checking=Checking(
                interval=self["verify_interval"],
                restore=self["restore"],
                max_writes=self["max_writes"],
                credential=self.credential(),
                store=self["store"],
                copy=not self["no_copy"],
            ),
            invocation=invocation,
            source=Provenance(partial(self._read_again, invocation), frozenset(self.document)),
        )

    def _invocation(self) -> Invocation:
        def absolute(path: Path | None) -> str | None:
            return str(path.absolute()) if path else None

        keyed = (each for each in reversed(list(self.tables.values())) if "api_key_file" in each)
        key_files = {each["namespace"]: str(each["api_key_file"].absolute()) for each in keyed}
        implied = {} if self.given("config") else {"--config": str(default_config())}
        for name in ("outbox", "upstream", "upstream_host", "listen", "api_key_file", "store"):
            is_usual = self.given(name) is None and name not in self.left_out
            if (value := self[name]) and (self.is_in_file(name) or is_usual):
                implied[flag_of(name)] = str(value.absolute() if isinstance(value, Path) else value)
        if "--upstream" in implied:
            implied["--api"] = implied["--upstream"]
        return Invocation(
            absolute(self.path),
            absolute(self.key_file()),
            key_files,
            store=absolute(self["store"]),
            implied=implied,
        )

    def _read_again(self, files: Invocation) -> Settings:
        for name in filter(None, [files.config, files.api_key_file, *files.key_files.values()]):
            with suppress(OSError):  # reading it says why
                if Path(name).is_fifo():  # it would wait for a writer, or else pass for an empty file
                    raise BadSettings(f"{name} is a pipe, which cannot be read again; restart the proxy")
        # A default file that has gone is an error, and not an empty config.
        config = _load_file(self.flags, self.path, "serve") if self.path else load(self.flags, "serve")
        if config.left_out and not self.left_out:
            raise BadSettings(f"{self.path} is now about another DuckBrain than {self['upstream']}")
        return config.for_server()


class LastServe(NamedTuple):
    """What an outbox says of its `serve`."""

    upstream: Address | None = None
    upstream_host: str | None = None
    is_running: bool = False
    # Where this machine reaches it while it runs.
    proxy: Address | None = None
    # What its proxy answers at /_proxy/outbox.
    identity: str | None = None
    listen: Endpoint | None = None
    # The real path of the config file that it was given by name.
    config: str | None = None


def _last_serve(outbox: Path) -> LastServe:
    """Empty if there is no outbox. If it can't be read, whoever uses it next says why."""
    with suppress(OutboxError), read_only(outbox) as queries:
        upstream, host, _ = served_with(queries)
        invocation = Invocation(**json.loads(queries.setting("invocation") or "{}"))
        listen = inputs.ENDPOINT.parse(invocation.listen) if invocation.listen else None
        named = None if "--config" in invocation.implied else invocation.config
        is_running = has_server(outbox)
        return LastServe(
            parse_address(upstream) if upstream else None,
            host,
            is_running,
            on_loopback(listen) if listen and is_running else None,
            outbox_identity(queries) if is_running else None,
            listen,
            named and os.path.realpath(named),
        )
    return LastServe()


def on_loopback(listen: Endpoint) -> Address | None:
    """None for any other address, since the proxy may not accept that as a `Host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host)
    is_known = host in ("127.0.0.1", "::1", "localhost") and listen.port
    return Address("http", str(listen._replace(host=host))) if is_known else None


def _fleet(configs: Mapping[str, Config]) -> dict[str, Project]:
    try:
        projects = as_fleet([each.project(each.table["namespace"], name) for name, each in configs.items()])
    except KeysShared as error:
        raise BadSettings(str(error)) from None
    return {project.name: project for project in projects}


def _chosen_names(tables: Mapping[str, Mapping[str, Any]], flags: dict[str, Any]) -> list[str]:
    """Empty if `-n` gives a namespace that no table has."""
    name, namespace = flags.get("project"), flags.get("namespace")
    if name and name not in tables:
        known = f"there are {', '.join(tables)}" if tables else "give the --config file that has it"
        raise BadSettings(f"no [[project]] is named {name!r}; {known}")
    if not (tables or namespace):
        raise BadSettings("give -n NAMESPACE, or have `init DIR --save` find your projects")
    sharing = [each for each, table in tables.items() if namespace in (None, table["namespace"])]
    if name and name not in sharing:
        raise BadSettings(f"the project {name!r} is not in the namespace {namespace!r}")
    names = [name] if name else sharing
    if "events" not in flags or not names:
        return names
    ledger = os.path.realpath(flags["events"])
    owners = [each for each, table in tables.items() if os.path.realpath(table.get("events", "")) == ledger]
    if owners and not set(owners) & set(names):
        raise BadSettings(f"the ledger {flags['events']} is that of --project {owners[0]}")
    return [each for each in names if each in owners] or names


# Which DuckBrain a run is about.

# How a run finds DuckBrain. `serve` goes by `upstream` alone. The Python API, and a command without --api,
# also ask the outbox. The other commands go by `api` first.
Reach = Literal["serve", "outbox", "api"]


def is_same(one: Address | None, other: Address | None) -> bool:
    return bool(one and other) and is_same_server(str(one), str(other))


def _for_this_duckbrain(config: Config, reach: Reach) -> Config:
    """Leaves out what the default config file says of its DuckBrain, if the run is about another."""
    top = config.top
    described: Address = top.get("upstream", _SERVER.upstream)
    if is_same(about := _duckbrain_of(config, described, reach), described):
        return config
    unfit, outbox = set(_OF_DUCKBRAIN), _outbox_of_file(config)
    if config.given("outbox") == top.get("outbox"):
        # The file's outbox is still the one if it has followed DuckBrain to this address, or is about to.
        owner = _last_serve(outbox).upstream or top.get("upstream", about)
        is_moving = reach == "serve" and Config(config.flags)["rebind"]
        is_files_proxy = "outbox" not in top or is_moving or is_same(owner, about)
    else:
        is_files_proxy = os.path.realpath(config["outbox"]) == os.path.realpath(outbox)
    if not is_files_proxy:
        unfit |= _OF_PROXY
    left_out = tuple(name for name in (*top, *["project"] * bool(config.tables)) if name in unfit)
    why = f"{config.path} is about {described}, not {about}, so these are left out: {', '.join(left_out)}."
    kept = {name: value for name, value in top.items() if name not in unfit}
    return replace(config, top=kept, tables={}, left_out=left_out, why_left_out=why if left_out else "")


def _outbox_of_file(config: Config) -> Path:
    outbox: Path = config.top.get("outbox") or _usual_outbox()
    return outbox


def _duckbrain_of(config: Config, described: Address, reach: Reach) -> Address:
    """The first of: the address that the run names, its outbox's, and the default config file's."""
    named = Config(config.flags)
    upstream: Address | None = named.given("upstream")
    if reach == "api":
        api = config.flags.get("api") or (None if "upstream" in config.flags else named["api"])
        if api := api or (None if upstream else config.top.get("api")):
            return _behind(api, config, described)
    if upstream or reach == "serve":
        return upstream or described
    served = config.served()
    # An idle outbox may only be behind an edit of the file, which the next `serve` takes up.
    knows_better = served.is_running or named.given("outbox") or "upstream" not in config.top
    return served.upstream if served.upstream and knows_better else described


def _behind(api: Address, config: Config, described: Address) -> Address:
    """The DuckBrain behind `api` if that is the proxy of the run's outbox or the file's, or else `api`."""
    if is_same(api, described):
        return described
    serves = [_last_serve(each) for each in dict.fromkeys([config["outbox"], _outbox_of_file(config)])]
    for each in serves:
        if each.upstream and is_same(api, each.proxy):
            return each.upstream
    if is_same(api, config.top.get("api")):
        return described
    is_usual_place = is_same(api, on_loopback(config["listen"]))
    if is_usual_place or any(each.is_running for each in serves):
        identity = _ask_identity(api, config.flags.get("upstream_host"))
        for each in serves:
            if each.upstream and identity and identity == each.identity:
                return each.upstream
        if identity is None and is_usual_place:  # the proxy is stopped, which `mcp` outlasts
            return serves[0].upstream or described
    return api


def _ask_identity(api: Address, host: str | None) -> str | None:
    """Sends no key. None if nothing takes a connection there, and empty if no proxy answers."""
    import asyncio

    from proxy.duckbrain.client import Client
    from proxy.duckbrain.replies import NoReply, TooLarge

    async def ask() -> str | None:
        async with aclosing(Client(api, timeout=_PATIENCE, host=host)) as client:
            return (await client.request("GET", "/_proxy/outbox", max_bytes=2**16)).text("id")

    try:
        return asyncio.run(ask())
    except TooLarge:
        return ""
    except NoReply as error:
        return None if error.code == Code.UNREACHABLE else ""


# Reading the variables and the file.


def load(flags: Mapping[str, Any], reach: Reach = "api") -> Config:
    """The whole file is checked, since one serves every command. A variable is checked when it is used."""
    path = Config(flags)["config"]
    if path is None and not os.path.lexists(path := default_config()):
        return Config(flags)
    return _load_file(flags, path, reach)


def _load_file(flags: Mapping[str, Any], path: Path, reach: Reach) -> Config:
    config = from_document(flags, path, _read(path))
    return config if config.given("config") else _for_this_duckbrain(config, reach)


def from_document(flags: Mapping[str, Any], path: Path, document: Mapping[str, Any]) -> Config:
    top = _values({key: each for key, each in document.items() if key != "project"}, _AT_THE_TOP, path)
    return Config(flags, path, document, top, _tables(document.get("project", []), path))


def _parsed(setting: Setting, text: str, where: str) -> Any:
    try:
        return setting.kind.parse(text)
    except ValueError as error:
        raise BadSettings(f"{where}: {error}") from None


def _from_variable(name: str) -> Any:
    setting = SETTINGS[name]
    for variable in filter(None, (variable_of(name), setting.also)):
        if text := os.environ.get(variable):
            where = f"{variable} ({flag_of(name)})"
            if not setting.is_list:
                return _parsed(setting, text, where)
            # A URL for mail can have commas of its own.
            comma = rf",\s*(?={inputs.URL_SCHEME}|$)" if setting.kind is inputs.SECRET_URL else ","
            return tuple(_parsed(setting, each, where) for each in re.sub(comma, " ", text).split())
    return None


def _values(
    table: Mapping[str, Any], known: Mapping[str, Setting], path: Path, of: str = ""
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written, value in table.items():
        name, where = written.replace("-", "_"), f"{written!r} in {of}{path}"
        if name not in known:
            raise BadSettings(f"{where}: there is no such setting; there are {', '.join(sorted(known))}")
        if name in values:
            raise BadSettings(f"{where}: it is given twice")
        values[name] = _from_toml(known[name], value, where)
        if known[name].kind is inputs.PATH:
            # Relative to the file, so that every command finds the same outbox wherever it is run.
            values[name] = path.parent / values[name]
    return values


def _from_toml(setting: Setting, value: object, where: str) -> Any:
    if setting.kind is inputs.SWITCH:
        if not isinstance(value, bool):
            raise BadSettings(f"{where}: it must be true or false, without quotes")
        return value
    items = value if isinstance(value, list) and setting.is_list else [value]
    if any(type(each) not in (str, int, float) for each in items):
        raise BadSettings(f"{where}: it must be a string or a number")
    parsed = tuple(_parsed(setting, str(each), where) for each in items)
    return parsed if setting.is_list else parsed[0]


def _tables(tables: object, path: Path) -> dict[str, dict[str, Any]]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise BadSettings(f"'project' in {path}: start each project with [[project]], in double brackets")
    projects: dict[str, dict[str, Any]] = {}
    for number, table in enumerate(tables, start=1):
        of = f"[[project]] {number} of "
        values = _values(table, _IN_A_TABLE, path, of)
        if "namespace" not in values:
            raise BadSettings(f"{of}{path} needs a namespace")
        if (name := values.pop("name", values["namespace"])) in projects:
            raise BadSettings(f"{of}{path} needs a `name` of its own: another project is {name!r}")
        if "repo" in values:
            if "events" in values:
                raise BadSettings(f"{of}{path} has `events` and `repo`; give one")
            values["events"] = ledger_of(values.pop("repo"))
        projects[name] = values
    return projects


def _read(path: Path) -> dict[str, Any]:
    import tomllib

    text = config_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadSettings(f"the config file {path} is not valid TOML: {error}") from None


def config_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_CONFIG + 1)
    except OSError as error:
        raise BadSettings(f"cannot read the config file {path}: {error.strerror}") from None
    if len(data) > LARGEST_CONFIG:
        raise BadSettings(f"the config file {path} is over the limit of {LARGEST_CONFIG // 2**20} MiB")
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError:
        raise BadSettings(f"the config file {path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None

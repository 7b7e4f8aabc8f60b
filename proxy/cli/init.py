"""`init`: looks at DuckBrain and at the repositories, and writes the config that describes them.

It writes nothing to DuckBrain. It saves only an address and a key that it has seen work, in files that only
their owner can read, and replaces nothing without --force.
"""

import json
import os
import shlex
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import click

from outbox.entry import Headers
from proxy import inputs
from proxy.cli.options import command, option
from proxy.cli.output import CannotTell, run_with_progress, table
from proxy.reconcile.keys import Template
from proxy.reconcile.project import BOARD, Project, ledger_of
from proxy.settings import SETTINGS, Access, Config, config_text, default_config, from_document
from proxy.text import counted, printable

if TYPE_CHECKING:
    from proxy.reconcile.init import FoundProject
    from proxy.session import ApiSession

# With --save, these go into the file if a flag or a variable gives them.
_PASSED_ON = ("listen", "outbox", "notify", "heartbeat")
_HEADING = "# Made by `duckbrain-proxy init`. Each key is the name of a flag.\n"


class Discovery(NamedTuple):
    # Empty if a proxy did not say.
    upstream: str
    store: Path | None
    projects: Sequence["FoundProject"]


@command("upstream", "api", "upstream_host", "api_key_file", "store", "listen", "notify", "heartbeat")
@click.argument(
    "folders", metavar="[DIR]...", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@option("--save", help="Write the config file that every command reads, and do not print it.")
@option("--force", help="With --save, update a config file that exists. The old one is kept as FILE.old.")
@option("--output", kind=inputs.PATH, help="Write the config to this new file, and do not print it.")
def init(config: Config, folders: Sequence[Path], save: bool, force: bool, output: Path | None) -> None:
    """Set the proxy up: try DuckBrain's address and key, find its store, and find the projects below DIR.

    A project is a repository with a ledger. Its namespace and keys are worked out from what DuckBrain holds.
    After `init --save`, the other commands need no flags.

    Exit status: 3 if DuckBrain could not be read, or if no project below DIR could be settled.
    """
    if (save and output) or (force and not save):
        raise click.UsageError("give --save, --save --force, or --output FILE")
    if output and os.path.lexists(output):
        raise click.UsageError(f"{output} exists, and init overwrites nothing; give --output a new file")
    if output and not os.path.isdir(output.parent):  # noqa: PTH112 - it never raises
        raise click.UsageError(f"there is no folder {output.parent} to write {output.name} in")
    if save and config.path and not force:
        raise click.UsageError(f"{config.path} exists; edit it, or add --force to have it updated")
    if save and not config.names_address():
        _check_file_is_in_use(config)
    access, credential = config.access(), config.credential()
    found = run_with_progress("init", lambda tell: _discover(config, access, credential, folders, tell))
    for each in found.projects:
        click.echo(printable(f"{each.name}: {_evidence(each)}"), err=True)
    settled = sum(1 for each in found.projects if each.setup)

    top = {
        "api": None if save else config["api"],
        "upstream": found.upstream or config.given("upstream"),
        "upstream_host": config["upstream_host"] or access.upstream_host,
        "api_key_file": config.key_file(),
        "store": found.store,
    }
    try:
        if save:
            _save(config, top, found.projects, credential, force=force)
        elif output:
            with output.open("xb") as file:
                file.write(_config_text(top, found.projects).encode())
        else:
            click.echo(_config_text(top, found.projects).encode(), nl=False)
    except OSError as error:
        if isinstance(error, BrokenPipeError) or not (save or output):  # standard output, and not the file
            raise
        raise click.UsageError(f"cannot write {error.filename or 'the config'}: {error.strerror}") from None
    if folders and not settled:
        raise CannotTell("no project could be settled")
    if folders and not save:
        dry_run = shlex.join(["duckbrain-proxy", "reconcile", "--config", str(output or "FILE")])
        share = f"{settled:,} of {counted(len(found.projects), 'project')}"
        click.echo(printable(f"Settled {share}. Next: {dry_run}"), err=True)


async def _discover(
    config: Config, access: Access, credential: Headers, folders: Sequence[Path], tell: Callable[[str], None]
) -> Discovery:
    from proxy.duckbrain.failures import or_no_verdict
    from proxy.reconcile.init import discover, find_repositories
    from proxy.recovery.evidence import Stores
    from proxy.session import connect

    repositories, store = find_repositories(folders, progress=tell), config["store"]
    if folders and not repositories:
        raise click.UsageError(f"no repository below {', '.join(map(str, folders))} has {BOARD}/events.jsonl")
    async with connect(access, credential) as session:
        await _try_key(session)
        projects = await discover(repositories, session.api.reads, store=store, progress=tell)
        served = config.served()
        upstream = str(served.upstream) if access.api == served.proxy else await session.upstream()
        # What the outbox remembers may be the folder of another DuckBrain.
        outbox = access.outbox if upstream == str(served.upstream) else None
        with or_no_verdict():
            root = await Stores.beside(outbox, session.api.reads).first(store)
    if root and not store:
        store = root.parent if root.name == "namespaces" else root
    return Discovery(upstream, store, projects)


async def _try_key(session: "ApiSession") -> None:
    """Raises `NoVerdict` unless a DuckBrain answers, and knows the key if it asks for one."""
    from proxy.duckbrain.failures import NoVerdict, or_no_verdict

    reads = session.api.reads("default")
    with or_no_verdict():
        await reads.namespaces()
    try:
        with or_no_verdict():
            await reads.batch_read("", most_rows=1)
    except NoVerdict as error:
        # The key may be for other namespaces only, and this one may be damaged.
        if error.status not in (403, 500):
            raise


# Saving


def _check_file_is_in_use(config: Config) -> None:
    """Or an `upstream` that was edited while `serve` runs would be set back."""
    served = config.served()
    if served.upstream and config.left_out:
        written = config.document.get("upstream", SETTINGS["upstream"].default)
        raise click.UsageError(
            f"{config.path} is about {written}, but the outbox {config['outbox']} belongs to "
            f"{served.upstream}; start `serve` anew with that file, or say which to save with --upstream"
        )
    if served.is_running:
        config.check_upstream(served)


def _save(
    config: Config,
    top: dict[str, Any],
    projects: Sequence["FoundProject"],
    credential: Headers,
    *,
    force: bool,
) -> None:
    import tomllib

    path = config.path or default_config()
    if not top["upstream"]:
        raise click.UsageError("that proxy does not say where DuckBrain is; give --upstream")
    top |= {name: config.given(name) for name in _PASSED_ON}
    dropped = {*config.left_out, *(["api"] if {"api", "upstream"} & config.flags.keys() else [])}
    new = {name: value for name, value in top.items() if value and value != config.top.get(name)}
    key_file, own_key = top["api_key_file"], path.with_name("api.key")
    # A variable or a pipe will not be there for the next command.
    needs_copy = credential and not (key_file and key_file.is_file())
    if needs_copy:
        new["api_key_file"] = own_key
        if os.path.lexists(own_key) and not force:
            raise click.UsageError(
                f"{own_key} exists; give it as --api-key-file, or add --force to replace it"
            )
    # A table that is there already may have been edited, so only new projects are added.
    ledgers = {os.path.realpath(each["events"]) for each in config.tables.values() if "events" in each}
    added = [each for each in projects if os.path.realpath(ledger_of(each.folder)) not in ledgers]
    text = _updated(config_text(path) if config.path else "", dropped, new, added)

    saved = from_document({}, path, tomllib.loads(text))
    saved.check_projects()  # the new ones can clash with the old, and `serve` would then refuse the file
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if needs_copy:
        _replace(own_key, f"{credential[0][1]}\n".encode())
    _replace(path, text.encode())
    if config.left_out:
        names = ", ".join(name for name in config.left_out if name != "upstream") or "its address"
        said = (
            f"The file was about another DuckBrain than {top['upstream']}, so what it said of that one was "
            f"dropped: {names}. If DuckBrain has only moved, put {path.name}.old back and edit `upstream`."
        )
        click.echo(printable(said))
    _tell_what_is_protected(saved)


def _replace(path: Path, content: bytes) -> None:
    path = Path(os.path.realpath(path))  # a link, as to a repository of dotfiles, stays a link
    if path.exists() and not path.is_file():
        raise click.UsageError(f"{path} is not an ordinary file, so init does not replace it")
    if path.exists() and (old := path.read_bytes()) != content:
        _write_privately(path.with_name(f"{path.name}.old"), old)
    _write_privately(path, content)


def _write_privately(path: Path, content: bytes) -> None:
    """Whole or not at all, since a `serve` may read it at any moment."""
    import tempfile

    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _tell_what_is_protected(config: Config) -> None:
    from proxy.duckbrain.files import root_of

    key_file, flags = config["api_key_file"], config.flags_to_repeat()
    store = config["store"] and root_of(config["store"])
    again = shlex.join(["duckbrain-proxy", "init", "--save", "--force", *flags])
    protected = [
        ["Writes", f"recorded, sent to {config['upstream']} and read back before a caller hears of success"],
    ]
    exposed: list[list[str]] = []

    def say(name: str, is_on: object, on: str, off: str) -> None:
        (protected if is_on else exposed).append([name, on if is_on else off])

    say(
        "Records",
        config["verify_interval"] and not config["no_copy"],
        "copied and checked while `serve` runs, so that `recover` can bring back what DuckBrain loses",
        "`verify_interval` or `no_copy` turns their checks or their copy off",
    )
    say(
        "Store",
        store,
        f"{store}, so lost records come back with their own ids and times",
        "not found yet; until `serve` finds it or --store names it, restored records get new ids and times",
    )
    say(
        "Ticks",
        config.tables,
        f"{counted(len(config.tables), 'project')} watched for missing narrations",
        "no project's ledger is watched; give the folder that holds your repositories",
    )
    say(
        "Messages",
        config["notify"],
        f"each problem is sent to {counted(len(config['notify']), 'URL')}",
        "nobody is told of a problem; --notify URL sends each one there",
    )
    say(
        "Heartbeat",
        config["heartbeat"],
        "its URL is fetched each minute while all is well",
        "nobody notices if the proxy itself stops; --heartbeat URL is fetched each minute",
    )
    if key_file and key_file.stat().st_mode & 0o077:
        chmod = shlex.join(["chmod", "600", str(key_file)])
        exposed.append(["API key", f"other users may be able to read its file; run `{chmod}`"])

    click.echo(printable(f"Saved {config.path}." + (f" The API key is in {key_file}." if key_file else "")))
    click.echo(f"\nProtected:\n{table(protected, indent='  ')}")
    if exposed:
        click.echo(f"\nNot protected:\n{table(exposed, indent='  ')}")
        click.echo(printable(f"  To add any of these, give it to `{again}`."))
    serve = shlex.join(["duckbrain-proxy", "serve", *flags])
    verb = "restart" if config.served().is_running else "run"
    click.echo(
        printable(f"\nNext: {verb} `{serve}`, and point your callers at http://{config['listen']}", keep="\n")
    )


# The file's text


def _config_text(top: Mapping[str, Any], projects: Sequence["FoundProject"]) -> str:
    """A file that every command takes as it is."""
    lines = [_setting(name, value) for name, value in top.items() if value is not None]
    if not top["upstream"]:
        lines.append("# That proxy does not say where DuckBrain is. For `serve`, add `upstream`.")
    return _HEADING + "".join(f"{line}\n" for line in lines) + "".join(map(_table, projects))


def _updated(
    text: str, dropped: Container[str], new: Mapping[str, Any], added: Sequence["FoundProject"]
) -> str:
    """All else in the file stays as it was written, with its comments."""
    import tomlkit

    document, missing = tomlkit.parse(text.removeprefix(_HEADING)), dict(new)
    for key in list(document):
        if (name := key.replace("-", "_")) in new:
            document[key] = tomlkit.value(_as_toml(missing.pop(name)))
        elif name in dropped:
            del document[key]
    if added and isinstance(inline := document.get("project"), tomlkit.items.Array):
        del document["project"]  # TOML lets no table be added to an inline array
        document.update({"project": inline.unwrap()} if inline else {})
    # New keys go first, where no project that is only a comment so far can come to own them.
    text = "".join(f"{_setting(name, value)}\n" for name, value in missing.items()) + document.as_string()
    return _HEADING + text.rstrip() + "\n" + "".join(each for each in map(_table, added) if each not in text)


def _table(found: "FoundProject") -> str:
    lines = ["[[project]]", _setting("name", found.name), _setting("repo", found.folder)]
    if found.setup:
        lines += _project_settings(found.setup.project)
    else:
        lines.append(_setting("namespace", found.namespace or "NAMESPACE"))
        lines = [f"# {printable(line)}" for line in lines]
    return "\n".join(["", f"# {printable(_evidence(found))}", *lines, ""])


def _evidence(found: "FoundProject") -> str:
    return found.setup.evidence if found.setup else f"not settled: {'; '.join(found.reasons)}"


def _project_settings(project: Project) -> Iterator[str]:
    yield _setting("namespace", project.namespace)
    if project.key_template:
        yield _setting("key_template", project.key_template.family(project.namespace))
    if project.accept:
        yield _setting("accept", [_accepted(each, project.namespace) for each in project.accept])
    if project.from_tick > 1:
        yield "# Its ledger begins at this tick, so earlier ones are not judged."
        yield _setting("from_tick", project.from_tick)
    if project.key_prefix:
        yield from (_setting("match", "time"), _setting("key_prefix", project.key_prefix))
        if project.timezone:
            yield _setting("timezone", project.timezone)
        yield "# Its gaps are only reported. To have them filled, add a key_template for the backfills."


def _accepted(template: Template, namespace: str) -> str:
    ticks = template.ticks
    last = "" if ticks.stop == Template("", 0, "").ticks.stop else ticks[-1]
    return f"{template.family(namespace)}@{ticks[0]}-{last}"


def _setting(name: str, value: object) -> str:
    return f"{name} = {_as_toml(value)}"


def _as_toml(value: object) -> str:
    """JSON's values are TOML's, once all that a terminal would act on is escaped."""
    if type(value) in (list, tuple):
        return f"[{', '.join(map(_as_toml, cast(Sequence[object], value)))}]"
    if isinstance(value, int | float):
        return json.dumps(value)
    quoted = json.dumps(str(value.absolute() if isinstance(value, Path) else value), ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)

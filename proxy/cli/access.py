"""The options of the commands that talk to DuckBrain themselves: where it is, the key, and how to deliver."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import click

from outbox.entry import Headers
from proxy import inputs
from proxy.cli import values
from proxy.cli.config import ENV_PREFIX, F, all_of, setting, with_outbox
from proxy.duckbrain.address import Address
from proxy.engine.interface import Policy
from proxy.server.settings import Settings

_DEFAULTS = Settings(Path())
_POLICY = _DEFAULTS.policy

upstream_host_option = setting(
    "--upstream-host", type=values.HOST, help="The Host header for DuckBrain, if not its URL's."
)
api_key_file_option = setting(
    "--api-key-file",
    type=values.PATH,
    per_project=True,
    help="A file that holds the API key. Without it, DUCKBRAIN_API_KEY does.",
)


class Access(NamedTuple):
    api: Address
    outbox: Path
    policy: Policy = _POLICY
    upstream_host: str | None = None
    retries: int = 3
    wait: float = 60.0


def with_api(command: F) -> F:
    """Adds `--api` and `--api-key-file`. Give the latter to `operator_credential`."""
    command = api_key_file_option(command)
    return setting(
        "--api",
        type=values.ADDRESS,
        also="DUCKBRAIN_API",
        default=str(_DEFAULTS.upstream),
        help="The URL of DuckBrain or of the proxy, or unix:PATH.",
    )(command)


def with_guard(command: F) -> F:
    """Adds the flags that say which writes are refused."""
    options = [
        setting(
            "--max-body", type=values.SIZE, default=_POLICY.max_body, help="The largest body, once inflated."
        ),
        setting(
            "--no-guard",
            is_flag=True,
            help="Let attributes through that make an August namespace unreadable.",
        ),
    ]
    return all_of(options)(command)


def with_delivery(command: F) -> F:
    """Adds the flags that say how entries are delivered."""
    options = [
        setting(
            "--deadline",
            type=values.DURATION,
            default=f"{_POLICY.deadline:g}s",
            help="How long a caller waits.",
        ),
        setting(
            "--upstream-timeout",
            type=values.DURATION,
            default=f"{_POLICY.upstream_timeout:g}s",
            help="How long the proxy waits for a reply from DuckBrain.",
        ),
        setting(
            "--settle",
            type=values.DURATION,
            default=f"{_POLICY.settle:g}s",
            help="How long a POST without a reply is given to land before it counts as absent.",
        ),
        setting(
            "--max-attempts",
            type=values.COUNT,
            default=_POLICY.max_attempts,
            help="Lost POSTs that park an entry.",
        ),
        with_guard,
        upstream_host_option,
    ]
    return all_of(options)(command)


def with_access(command: F) -> F:
    """Adds every option that `access_from` takes."""
    return all_of(
        [
            with_api,
            with_outbox,
            setting("--retries", type=values.COUNT, default=3, help="The most POSTs for one write."),
            setting("--wait", type=values.DURATION, default="60s", help="How long a write is waited for."),
            with_delivery,
        ]
    )(command)


def policy_from(options: dict[str, Any]) -> Policy:
    """From the options that `with_delivery` adds."""
    named = {name: options[name] for name in Policy._fields if name in options}
    return Policy(guard=not options["no_guard"], **named)


def access_from(options: dict[str, Any]) -> Access:
    return Access(
        options["api"],
        options["outbox"],
        policy_from(options),
        options["upstream_host"],
        min(options["retries"], options["max_attempts"]),
        options["wait"],
    )


def operator_credential(key_file: Path | None) -> Headers:
    """The key in `key_file`, or else in DUCKBRAIN_API_KEY, as a header. No message repeats it."""
    from proxy.duckbrain.files import as_utf8

    if key_file is None:
        key, where = os.environ.get("DUCKBRAIN_API_KEY", "").strip(), "DUCKBRAIN_API_KEY"
        if not key:
            return ()
    else:
        where = f"the key file {key_file}"
        try:
            with key_file.open("rb") as file:
                key = as_utf8(file.read(4 * inputs.LONGEST_API_KEY)).decode(errors="replace")
        except OSError as error:
            raise click.UsageError(f"cannot read {where}: {error.strerror}") from None
    return key_credential(key, where)


def key_credential(key: str, where: str) -> Headers:
    try:
        return inputs.credential(key, where)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def outbox_secret() -> bytes | None:
    """Never a flag, which other users could read in the list of processes."""
    return os.fsencode(os.environ.get(f"{ENV_PREFIX}SECRET", "")).strip() or None

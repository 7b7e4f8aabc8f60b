"""Connects a command to the outbox and to DuckBrain for a recovery. Slow to import."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import cache, partial
from pathlib import Path

from outbox.causes import Code
from outbox.entry import Headers
from outbox.errors import OutboxError, explained, unusable
from outbox.locks import has_server
from outbox.queries import Queries
from outbox.store import Outbox, open_outbox
from proxy.cli.access import Access, outbox_secret
from proxy.delivery.binding import outbox_identity
from proxy.delivery.errands import ThroughOutbox
from proxy.delivery.handover import Handover
from proxy.delivery.remote import Api
from proxy.duckbrain.address import is_same_server, parse_address
from proxy.duckbrain.client import Client, NoReply, TooLarge
from proxy.recovery.check import Checker, Source
from proxy.recovery.repairing import Repairer
from proxy.recovery.rewrite import Rewriter
from proxy.recovery.run import Recovery


@asynccontextmanager
async def recovering(
    access: Access,
    settings_of: Callable[[str], tuple[Headers, Path | None]],
    progress: Callable[[str], None],
    *,
    repairs: bool,
) -> AsyncIterator[Recovery]:
    """`settings_of` gives a namespace's key and store. Raises what `or_no_verdict` takes."""
    timeout = access.policy.upstream_timeout
    async with (
        open_outbox(access.outbox, seals=False) as outbox,
        aclosing(Client(access.api, timeout=timeout, host=access.upstream_host)) as client,
    ):
        api_for = cache(lambda credential: Api(client, credential, patience=timeout))
        upstream = await outbox.read(partial(Queries.setting, name="upstream"))
        is_proxy = not (upstream and is_same_server(upstream, str(access.api)))
        if is_proxy:
            await _check_proxy(outbox, api_for(()), upstream)

        def source_of(namespace: str) -> Source:
            credential, store = settings_of(namespace)
            return Source(api_for(credential).get, credential, store)

        def rewriter_of(namespace: str) -> Rewriter:
            credential, _ = settings_of(namespace)
            return Rewriter(ThroughOutbox(handover, access.policy, access.retries, access.wait, credential))

        async def is_silent() -> bool:
            async with aclosing(Client(parse_address(upstream), timeout=timeout)) as direct:
                return await _is_silent(direct) and await _is_silent(client)

        handover = Handover(
            access.outbox, None if is_proxy else client, access.policy, secret=outbox_secret()
        )
        async with aclosing(handover):
            repairer = Repairer(outbox, is_silent, progress) if repairs else None
            yield Recovery(Checker(outbox, source_of, progress=progress), rewriter_of, repairer)


async def _check_proxy(outbox: Outbox, api: Api, upstream: str | None) -> None:
    """Another DuckBrain would show every record as lost, and with --apply be given them all."""
    address, advice = api.client.address, "leave --api out, or give --outbox another path"
    if not await api.is_proxy():
        raise OutboxError(f"the outbox {outbox.path} belongs to {upstream}, not to {address}; {advice}")
    if (await api.get("/_proxy/outbox", 2**16)).text("id") != await outbox.read(outbox_identity):
        raise OutboxError(f"the proxy at {address} does not serve the outbox {outbox.path}; {advice}")
    with explained(outbox.path):
        if not has_server(outbox.path):
            raise unusable(outbox.path, f"it is only a copy of the one that {address} serves")


async def _is_silent(client: Client) -> bool:
    """Whether nothing takes a connection at DuckBrain's address, asked directly or through the proxy."""
    with suppress(TooLarge):
        try:
            return (await client.request("GET", "/health")).text("code") == "UPSTREAM_UNAVAILABLE"
        except NoReply as error:
            return error.code == Code.UNREACHABLE
    return False

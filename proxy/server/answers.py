"""The names that the page and the proofs import from here."""

from aiohttp import web

from proxy import answers
from proxy.answers import credential_in, recorded_of
from proxy.duckbrain.address import host_name, is_loopback
from proxy.duckbrain.replies import Reply
from proxy.engine.interface import Outcome

__all__ = ["credential_in", "host_name", "is_loopback", "recorded_of"]


def _response(reply: Reply) -> web.Response:
    return web.Response(status=reply.status, headers=reply.headers, body=reply.body)


def error(status: int, code: str, message: str) -> web.Response:
    return _response(answers.error(status, code, message))


def outbox_unavailable(message: str) -> web.Response:
    return _response(answers.outbox_unavailable(message))


def about_write(outcome: Outcome) -> web.Response:
    return _response(answers.about_write(outcome))

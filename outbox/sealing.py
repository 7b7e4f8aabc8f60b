"""Keeps credentials out of the outbox file, so that a copy of it gives none away."""

import hashlib
import hmac
import json
import os
import re
import secrets
import tempfile
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from outbox.entry import Headers, harmless
from outbox.files import beside, sync_folder, unusable

_NONCE = 12
# No header can have this name.
_TARGET = ":target"


class Unsealable(Exception):
    """The credential was sealed with another secret."""


class Sealer:
    def __init__(self, secret: bytes, *, salt: bytes) -> None:
        if re.fullmatch(rb"[0-9a-f]{64}", secret):  # 256 bits, as in a key file: too many to guess
            keys = hmac.digest(salt, secret, "sha512")
        else:  # it may be a passphrase, so each guess is made slow
            keys = hashlib.scrypt(secret, salt=salt, n=2**14, r=8, p=1, dklen=64)
        self._cipher = AESGCM(keys[:32])
        self._mac_key = keys[32:]

    def identify(self, credential: Headers) -> bytes:
        """A value that is equal for equal credentials and tells nothing else. Empty for none."""
        return hmac.digest(self._mac_key, json.dumps(credential).encode(), "sha256") if credential else b""

    def seal(self, credential: Headers, *, context: bytes, target: str = "") -> bytes | None:
        """Encrypt. The result opens only with the same `context`, which ties it to its write.

        The write's `target` goes in too, unless all of it can be stored in the clear.
        """
        if harmless(target) != target:
            credential = (*credential, (_TARGET, target))
        if not credential:
            return None
        nonce = os.urandom(_NONCE)
        return nonce + self._cipher.encrypt(nonce, json.dumps(credential).encode(), context)

    def unseal(self, sealed: bytes | None, *, context: bytes) -> Headers:
        return tuple(pair for pair in self._open(sealed, context) if pair[0] != _TARGET)

    def unseal_target(self, sealed: bytes | None, *, context: bytes) -> str:
        """Empty if the stored one is whole."""
        return dict(self._open(sealed, context)).get(_TARGET, "")

    def _open(self, sealed: bytes | None, context: bytes) -> Headers:
        if sealed is None:
            return ()
        try:
            plain = self._cipher.decrypt(sealed[:_NONCE], sealed[_NONCE:], context)
        except (InvalidTag, ValueError):
            raise Unsealable from None
        return tuple((name, value) for name, value in json.loads(plain))


def file_secret(outbox: Path) -> bytes:
    """The secret in the key file beside the outbox, made if there is none. Hold the write lock."""
    path = beside(outbox, ".key")
    if not path.exists():
        _write_durably(path, secrets.token_hex(32).encode() + b"\n")
    secret = path.read_bytes().strip()
    if not secret:
        raise unusable(outbox, f"its key file {path} is empty; restore it, or delete it to get a new one")
    return secret


def _write_durably(path: Path, content: bytes) -> None:
    """A power cut must not leave sealed entries beside half a key."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name, buffering=0) as draft:  # mode 0600
        draft.write(content)
        os.fsync(draft.fileno())
        os.link(draft.name, path)
    sync_folder(path.parent)

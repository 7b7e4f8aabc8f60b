"""Credentials at rest."""

import stat
from functools import partial

import pytest

from outbox.entry import FINISHED, Move, State
from outbox.files import OutboxError, beside
from outbox.sealing import Sealer, Unsealable
from outbox.store import open_outbox
from tests.entries import add, make_move

CREDENTIAL = (("X-API-Key", "an-unmistakable-key"),)


def all_bytes(path):
    return b"".join(file.read_bytes() for file in path.parent.iterdir())


async def sealed_in(path, **options):
    async with open_outbox(path, **options) as outbox:
        return outbox.sealer.seal(CREDENTIAL, context=b"its write")


async def unsealed_in(path, sealed, *, context=b"its write", **options):
    async with open_outbox(path, **options) as outbox:
        return outbox.sealer.unseal(sealed, context=context)


async def test_a_credential_opens_after_a_restart_but_only_for_its_own_write(path):
    sealed = await sealed_in(path)
    assert b"unmistakable" not in sealed
    assert await unsealed_in(path, sealed) == CREDENTIAL
    with pytest.raises(Unsealable):
        await unsealed_in(path, sealed, context=b"another write")


async def test_a_given_secret_is_needed_again_and_is_put_in_no_file(path):
    sealed = await sealed_in(path, secret=b"a passphrase")

    assert not beside(path, ".key").exists()
    assert b"a passphrase" not in all_bytes(path)
    assert await unsealed_in(path, sealed, secret=b"a passphrase") == CREDENTIAL
    with pytest.raises(Unsealable):
        await unsealed_in(path, sealed, secret=b"another")


async def test_a_lost_key_file_leaves_the_outbox_usable_and_its_credentials_shut(path):
    sealed = await sealed_in(path)
    beside(path, ".key").unlink()
    with pytest.raises(Unsealable):
        await unsealed_in(path, sealed)


async def test_an_empty_key_file_is_not_taken_for_a_secret(path):
    await sealed_in(path)
    beside(path, ".key").write_bytes(b"\n")
    with pytest.raises(OutboxError, match=r"key file .* is empty"):
        await sealed_in(path)


async def test_only_equal_credentials_in_one_outbox_have_equal_ids(tmp_path):
    async with (
        open_outbox(tmp_path / "one.db", secret=b"shared") as one,
        open_outbox(tmp_path / "two.db", secret=b"shared") as two,
    ):
        known = one.sealer.identify(CREDENTIAL)
        assert one.sealer.identify(CREDENTIAL) == known
        assert one.sealer.identify((("X-API-Key", "another"),)) != known
        assert two.sealer.identify(CREDENTIAL) != known


async def test_only_the_owner_can_read_the_files(path):
    async with open_outbox(path, lead=True) as outbox:
        await outbox.write(add)
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}

    endings = ("", "-wal", "-shm", ".key", ".lock", ".driver")
    assert modes == {f"outbox.db{ending}": 0o600 for ending in endings}
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700


def test_a_credential_is_kept_until_its_entry_is_finished(edits):
    kept = {state for state in State if edits.entry(add(edits, state, state, sealed=b"sealed").id).sealed}
    assert kept == set(State) - set(FINISHED)


async def test_an_erased_credential_is_gone_from_the_files_after_a_stop(path):
    async with open_outbox(path) as outbox:
        seal = partial(outbox.sealer.seal, CREDENTIAL, context=b"")
        entries = await outbox.write(
            lambda edits: [add(edits, State.POSTED, f"/{number}", sealed=seal()) for number in range(300)]
        )
        await outbox.write(lambda edits: [make_move(edits, entry, Move.CONFIRM) for entry in entries[1:]])

    files = all_bytes(path)
    assert [entry.id for entry in entries if entry.sealed in files] == [1]


@pytest.mark.parametrize(
    ("secret", "identity"), [(b"a passphrase", "5f3ac9ef3bc1b038"), (b"0f" * 32, "fb4aac77d89d5d6a")]
)
def test_both_kinds_of_secret_give_the_keys_that_existing_outboxes_were_sealed_with(secret, identity):
    assert Sealer(secret, salt=b"salt").identify((("X-API-Key", "k"),)).hex().startswith(identity)

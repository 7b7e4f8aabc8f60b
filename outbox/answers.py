"""DuckBrain's last answers to the requests that begin an MCP session, for each credential."""

from outbox.queries import Topic

MOST_ANSWERS = 128
LARGEST_ANSWER = 256 * 1024


class Answers(Topic):
    def given_to(self, credential_id: bytes) -> dict[str, bytes]:
        """By request."""
        return dict(
            self._rows("SELECT request, result FROM answers WHERE credential_id = ?", [credential_id])
        )

    def keep(self, credential_id: bytes, request: str, result: bytes) -> None:
        """Those that have gone unchanged for longest make room."""
        self._db.execute("REPLACE INTO answers VALUES (?, ?, ?)", (credential_id, request, result))
        self._db.execute(
            "DELETE FROM answers WHERE rowid <= (SELECT rowid FROM answers ORDER BY 1 DESC LIMIT ?, 1)",
            [MOST_ANSWERS],
        )

    def forget(self, credential_id: bytes) -> None:
        self._db.execute("DELETE FROM answers WHERE credential_id = ?", [credential_id])

-- Format 5 of the outbox. Times are seconds since the epoch.
--
-- Checks and triggers do two things only: they refuse what must never be, and they keep counts, so that a
-- status costs the same at any size. What else follows from a change is in `edits.py`.
--
-- On the path of a write, a choice among three or more is spelt with OR. For an IN, SQLite would build a
-- table each time, which costs more than the change itself.

CREATE TABLE settings (
    name  TEXT PRIMARY KEY,
    value ANY NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE entries (
    -- AUTOINCREMENT, since callers and logs hold ids and one must never mean two writes.
    id             INTEGER PRIMARY KEY AUTOINCREMENT,
    -- Rises with every change, so that a process cannot overwrite what it has not seen.
    version        INTEGER NOT NULL,
    state          TEXT NOT NULL CONSTRAINT known_state CHECK (
                       state = 'pending' OR state = 'unknown' OR state = 'posted' OR state = 'parked'
                       OR state = 'confirmed' OR state = 'rejected' OR state = 'discarded'),
    -- '' while it is not known where a write that names no namespace went.
    namespace      TEXT NOT NULL,
    -- '' if the body was refused before a key could be read from it.
    key            TEXT NOT NULL,
    -- Its place in the order of all writes. Unlike the id, it changes when the entry goes to the back.
    position       INTEGER NOT NULL,
    -- Who made the write.
    origin         TEXT NOT NULL,
    -- The bytes that it counts for against the outbox's bound.
    size           INTEGER NOT NULL,
    -- NULL if the query, or an MCP call, names the namespace; otherwise the body's, or '' if that names none either.
    body_namespace TEXT,
    -- A hash of namespace, credential_id, condition and body: equal for a write and its repeats.
    fingerprint    BLOB NOT NULL,
    -- An HMAC of the credential; empty without one.
    credential_id  BLOB NOT NULL,
    sealed         BLOB,
    -- A hash of the caller's idempotency key, which holds only together with credential_id.
    idempotency    BLOB,
    -- Write only if the key has no live record.
    if_absent      INTEGER NOT NULL CHECK (if_absent IN (0, 1)),
    -- Write only if that confirmed entry's record is no longer the key's newest.
    repeat_of      INTEGER,
    -- The confirmed entry whose lost record this one writes again, if that record had an entry.
    restores       INTEGER,
    memory_id      TEXT,
    -- POSTs that may have stored a record.
    attempts       INTEGER NOT NULL CHECK (attempts >= 0),
    -- The attempts that park this entry, if its writer has set a bound of its own.
    max_attempts   INTEGER,
    created_at     REAL NOT NULL,
    updated_at     REAL NOT NULL,
    first_sent_at  REAL,
    -- No resend before this time.
    due_at         REAL,
    parked_from    TEXT CONSTRAINT parked_when_open CHECK (
                       parked_from = 'pending' OR parked_from = 'unknown' OR parked_from = 'posted'),
    cause          TEXT,
    -- For a write that goes to the active namespace: which that was when it was made, '' if that can't be
    -- known, or '*' if an operator has left it to the next look. NULL until then, and for any other write.
    active_namespace TEXT,
    -- The timestamp that its record was read back with, on DuckBrain's clock.
    stored_at      REAL,
    -- One of `entry.Code`, for as long as there is a cause.
    cause_code     TEXT,
    operation      TEXT NOT NULL DEFAULT 'create' CHECK (
                       operation = 'create' OR operation = 'replace' OR operation = 'remove'),
    -- The record that it replaces or removes. A removal that is done has it as its memory_id too.
    target_id      TEXT,
    -- Its PUT removed the old record and wrote no new one, so what it sends from then on is a POST.
    halfway        INTEGER NOT NULL DEFAULT 0 CHECK (halfway IN (0, 1)),
    -- first_sent_at on DuckBrain's clock, if that was known then.
    sent_date      REAL,
    -- A hash of the fingerprint and of its caller's name for this one call, by which a resend is known.
    call_id        BLOB,
    -- For a backfill: a JSON array of the keys under which the outbox must hold no real narration.
    tick_keys      TEXT,

    CONSTRAINT read_back_has_an_id CHECK (
        state NOT IN ('posted', 'confirmed') OR (memory_id IS NOT NULL AND namespace != '')),
    CONSTRAINT unposted_has_no_id CHECK (state NOT IN ('pending', 'unknown') OR memory_id IS NULL),
    CONSTRAINT sent_has_a_time CHECK (state NOT IN ('unknown', 'posted') OR first_sent_at IS NOT NULL),
    CONSTRAINT parked_can_resume CHECK ((state = 'parked') = (parked_from IS NOT NULL)),
    CONSTRAINT given_up_has_a_cause CHECK (
        cause IS NOT NULL OR NOT (state = 'rejected' OR state = 'parked' OR state = 'discarded')),
    CONSTRAINT finished_has_no_credential CHECK (
        sealed IS NULL OR NOT (state = 'confirmed' OR state = 'rejected' OR state = 'discarded'))
) STRICT;

CREATE INDEX entries_by_state ON entries (state);
-- These two hold each other's column, so that a filter on both need not read the entries.
CREATE INDEX entries_by_namespace ON entries (namespace, id, key);
CREATE INDEX entries_by_key ON entries (key, position, namespace);
CREATE INDEX entries_by_memory_id ON entries (memory_id) WHERE memory_id IS NOT NULL;
CREATE INDEX entries_by_idempotency ON entries (idempotency) WHERE idempotency IS NOT NULL;
CREATE INDEX entries_by_call ON entries (call_id) WHERE call_id IS NOT NULL;
CREATE INDEX entries_by_target ON entries (target_id) WHERE target_id IS NOT NULL;
CREATE INDEX entries_by_finish ON entries (updated_at)
WHERE state = 'confirmed' OR state = 'rejected' OR state = 'discarded';
CREATE INDEX entries_by_cause ON entries (cause_code) WHERE cause_code IS NOT NULL;
CREATE INDEX queues ON entries (key, namespace, position)
WHERE state = 'pending' OR state = 'unknown' OR state = 'posted';

-- The open entries that no earlier open entry of their key holds up. One whose namespace is not known
-- could land in any, so it queues with its key's entries in all of them.
CREATE VIEW heads AS
SELECT * FROM entries AS e
WHERE (state = 'pending' OR state = 'unknown' OR state = 'posted')
  AND NOT EXISTS (
      SELECT 1 FROM entries INDEXED BY queues WHERE (state = 'pending' OR state = 'unknown' OR state = 'posted')
      AND key = e.key AND namespace = e.namespace AND position < e.position)
  AND NOT EXISTS (
      SELECT 1 FROM entries INDEXED BY queues WHERE (state = 'pending' OR state = 'unknown' OR state = 'posted')
      AND key = e.key AND namespace = '' AND position < e.position)
  AND (namespace != '' OR NOT EXISTS (
      SELECT 1 FROM entries INDEXED BY queues WHERE (state = 'pending' OR state = 'unknown' OR state = 'posted')
      AND key = e.key AND position < e.position));

CREATE TRIGGER recorded_in_order AFTER INSERT ON entries
WHEN new.state = 'unknown' AND NOT EXISTS (SELECT 1 FROM heads WHERE id = new.id)
BEGIN SELECT RAISE(ABORT, 'an earlier entry of this key is open'); END;

CREATE TRIGGER sent_in_order BEFORE UPDATE OF state ON entries
WHEN old.state = 'pending' AND new.state = 'unknown' AND NOT EXISTS (SELECT 1 FROM heads WHERE id = old.id)
BEGIN SELECT RAISE(ABORT, 'an earlier entry of this key is open'); END;

CREATE TRIGGER unfinished_entries_stay BEFORE DELETE ON entries
WHEN old.state NOT IN ('confirmed', 'rejected', 'discarded')
BEGIN SELECT RAISE(ABORT, 'only a finished entry can be deleted'); END;

-- Bodies stand apart from entries, so that a change of state rewrites a small row.
CREATE TABLE requests (
    entry_id INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE,
    -- JSON: [target, [[header, value], ...]]
    head     TEXT NOT NULL,
    body     BLOB NOT NULL
) STRICT;

CREATE TRIGGER requests_never_change BEFORE UPDATE ON requests
BEGIN SELECT RAISE(ABORT, 'a recorded request cannot change'); END;

-- The record that an entry replaces or removes, as the JSON that DuckBrain served before the send.
CREATE TABLE originals (
    entry_id INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE,
    record   BLOB NOT NULL,
    -- JSON of `Remnant`, if its namespace had only a few records then.
    remnant  TEXT
) STRICT;

CREATE TABLE receipts (
    entry_id INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE,
    -- JSON: [status, [[header, value], ...]]
    head     TEXT NOT NULL,
    body     BLOB NOT NULL
) STRICT;

CREATE TABLE history (
    id       INTEGER PRIMARY KEY,
    entry_id INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE,
    at       REAL NOT NULL,
    action   TEXT NOT NULL,
    state    TEXT NOT NULL,
    status   INTEGER,
    cause    TEXT,
    cause_code TEXT
) STRICT;

CREATE INDEX history_by_entry ON history (entry_id);
-- The entries with a send that was given up, and may land all the same.
CREATE INDEX history_of_given_up ON history (entry_id) WHERE action = 'miss' OR action = 'force' OR action = 'discard';

-- One retry token for each request that has not been answered with success. It is written with the request
-- and deleted after the answer, so a failure, a disconnect and a crash all leave it behind.
CREATE TABLE credits (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    entry_id    INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE,
    fingerprint BLOB NOT NULL,
    at          REAL NOT NULL,
    -- The tokens that this row stands for. Those of an entry's failed requests are folded into one row.
    times       INTEGER NOT NULL DEFAULT 1,
    -- Its request has not been answered yet, or the proxy was killed before that.
    is_waiting  INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE INDEX credits_by_fingerprint ON credits (fingerprint);
CREATE INDEX credits_by_entry ON credits (entry_id);

-- The callers outside `serve` that wait on an entry. Until then, a refusal is heard and a change may start.
CREATE TABLE waiters (
    credit   INTEGER PRIMARY KEY,
    entry_id INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE,
    until    REAL NOT NULL
) STRICT;

-- A request that was passed through to remove one record, or a whole namespace.
CREATE TABLE removals (
    id        INTEGER PRIMARY KEY,
    -- The latest entry that it concerns. It is pruned with the last of them.
    entry_id  INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE,
    memory_id TEXT,
    namespace TEXT CHECK ((namespace IS NULL) != (memory_id IS NULL)),
    -- Names the request until it has ended, so that a refusal can withdraw it.
    request   BLOB,
    how       TEXT NOT NULL,
    at        REAL NOT NULL,
    status    INTEGER
) STRICT;

CREATE INDEX removals_by_entry ON removals (entry_id);
CREATE INDEX removals_by_target ON removals (memory_id, namespace);
CREATE INDEX removals_by_request ON removals (request) WHERE request IS NOT NULL;

-- The entries that have, or may have, removed their target. A DELETE that showed no effect is among them,
-- since DuckBrain can hide its tombstone for a time, and a caller's removal must never be undone.
CREATE VIEW removers AS
SELECT * FROM entries
WHERE target_id IS NOT NULL
    AND (halfway OR (first_sent_at IS NOT NULL AND (state != 'rejected' OR operation = 'remove')));

-- The entries whose record a caller has removed: by a request that passed through, or by the entry `remover`.
CREATE VIEW removed (entry_id, at, state, status, how, remover) AS
SELECT e.id, at, state, status, how, NULL
FROM entries AS e CROSS JOIN removals AS r ON r.memory_id = e.memory_id
WHERE operation != 'remove'
UNION ALL
SELECT e.id, at, state, status, how, NULL
FROM entries AS e CROSS JOIN removals AS r ON r.memory_id IS NULL AND r.namespace = e.namespace
WHERE e.id <= r.entry_id AND e.memory_id IS NOT NULL AND coalesce(first_sent_at, updated_at) <= at
    AND operation != 'remove'
UNION ALL
SELECT e.id, r.updated_at, e.state, (SELECT max(status) FROM history WHERE entry_id = r.id),
    iif(r.operation = 'replace', 'a PUT', 'a DELETE'), r.id
FROM entries AS e CROSS JOIN removers AS r ON r.target_id = e.memory_id
WHERE e.operation != 'remove';

-- DuckBrain's last results for the requests that begin an MCP session. `Answers` bounds them.
CREATE TABLE answers (
    credential_id BLOB NOT NULL,
    request       TEXT NOT NULL,
    result        BLOB NOT NULL,
    UNIQUE (credential_id, request)
) STRICT;

-- Where DuckBrain put the last REST write that had no namespace in its query.
CREATE TABLE landings (
    body_namespace TEXT PRIMARY KEY,
    namespace      TEXT NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE counts (
    state   TEXT PRIMARY KEY,
    entries INTEGER NOT NULL DEFAULT 0 CHECK (entries >= 0),
    bytes   INTEGER NOT NULL DEFAULT 0,
    -- When an entry last came into this state.
    last_at REAL
) STRICT, WITHOUT ROWID;

INSERT INTO counts (state) VALUES
    ('pending'), ('unknown'), ('posted'), ('confirmed'), ('rejected'), ('parked'), ('discarded');

-- The credentials that DuckBrain has accepted at some time. Any other is *unverified*.
CREATE TABLE accepted (
    credential_id BLOB PRIMARY KEY,
    -- What its entries take, and the last of them that was pruned. Triggers keep both.
    bytes         INTEGER NOT NULL DEFAULT 0,
    last_pruned   INTEGER
) STRICT, WITHOUT ROWID;

CREATE INDEX accepted_unused ON accepted (last_pruned) WHERE bytes = 0;

-- The bytes that the entries of each unverified credential take.
CREATE TABLE strangers (
    credential_id BLOB NOT NULL,
    finished      INTEGER NOT NULL,
    bytes         INTEGER NOT NULL,
    PRIMARY KEY (credential_id, finished)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER count_recorded AFTER INSERT ON entries
BEGIN
    UPDATE counts SET entries = entries + 1, bytes = bytes + new.size, last_at = new.updated_at
    WHERE state = new.state;
    UPDATE accepted SET bytes = bytes + new.size WHERE credential_id = new.credential_id;
    INSERT INTO strangers SELECT new.credential_id,
        new.state = 'confirmed' OR new.state = 'rejected' OR new.state = 'discarded', new.size
    WHERE new.credential_id NOT IN (SELECT credential_id FROM accepted)
    ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
END;

CREATE TRIGGER count_moved AFTER UPDATE OF state ON entries WHEN old.state != new.state
BEGIN
    UPDATE counts SET entries = entries - 1, bytes = bytes - old.size WHERE state = old.state;
    UPDATE counts SET entries = entries + 1, bytes = bytes + new.size, last_at = new.updated_at
    WHERE state = new.state;
END;

CREATE TRIGGER count_credential AFTER UPDATE OF state, credential_id ON entries
WHEN old.credential_id != new.credential_id OR new.credential_id NOT IN (SELECT credential_id FROM accepted)
BEGIN
    UPDATE accepted SET bytes = bytes - old.size WHERE credential_id = old.credential_id;
    UPDATE accepted SET bytes = bytes + new.size WHERE credential_id = new.credential_id;
    UPDATE strangers SET bytes = bytes - old.size
    WHERE credential_id = old.credential_id AND finished = (old.state IN ('confirmed', 'rejected', 'discarded'));
    INSERT INTO strangers SELECT new.credential_id, new.state IN ('confirmed', 'rejected', 'discarded'), new.size
    WHERE new.credential_id NOT IN (SELECT credential_id FROM accepted)
    ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
    DELETE FROM strangers WHERE credential_id = old.credential_id AND bytes = 0;
END;

CREATE TRIGGER count_deleted AFTER DELETE ON entries
BEGIN
    UPDATE counts SET entries = entries - 1, bytes = bytes - old.size WHERE state = old.state;
    UPDATE accepted SET bytes = bytes - old.size, last_pruned = old.id WHERE credential_id = old.credential_id;
    UPDATE strangers SET bytes = bytes - old.size WHERE credential_id = old.credential_id AND finished;
    DELETE FROM strangers WHERE credential_id = old.credential_id AND bytes = 0;
END;

-- What the watch last found of each project, as JSON; `watched.py` has the shapes. The columns are in order
-- of size, so that reading the first does not walk through the last.
CREATE TABLE projects (
    namespace TEXT PRIMARY KEY,
    watched   TEXT NOT NULL,
    strip     TEXT NOT NULL DEFAULT '[]',
    lasting   TEXT NOT NULL DEFAULT '[]'
) STRICT;

-- The entries that the diagnosis names, each with its finding's code and subject. They are the
-- parked and the refused.
CREATE TABLE troubles (
    entry_id  INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE,
    code      TEXT NOT NULL,
    subject   TEXT NOT NULL,
    at        REAL NOT NULL,
    -- For a refusal: the key whose next confirmed write ends it, or '' if that is any key of the same tick.
    -- For a parked write that is not in DuckBrain: the key whose next confirmed write replaces it.
    key       TEXT,
    namespace TEXT,
    -- For a refusal: its accepted credential, until a write with that is confirmed.
    streak    BLOB
) STRICT;

CREATE INDEX troubles_by_code ON troubles (code, subject, at);
CREATE INDEX troubles_by_key ON troubles (key, namespace) WHERE key IS NOT NULL;
CREATE INDEX troubles_by_streak ON troubles (streak, code) WHERE streak IS NOT NULL;

-- Kept by triggers, so that a diagnosis costs the same however many entries or records it names.
CREATE TABLE trouble_counts (
    code    TEXT NOT NULL,
    subject TEXT NOT NULL,
    entries INTEGER NOT NULL,
    PRIMARY KEY (code, subject)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER trouble_added AFTER INSERT ON troubles
BEGIN INSERT INTO trouble_counts VALUES (new.code, new.subject, 1) ON CONFLICT DO UPDATE SET entries = entries + 1; END;

CREATE TRIGGER trouble_regrouped AFTER UPDATE OF code, subject ON troubles
BEGIN
    INSERT INTO trouble_counts VALUES (new.code, new.subject, 1) ON CONFLICT DO UPDATE SET entries = entries + 1;
    UPDATE trouble_counts SET entries = entries - 1 WHERE code = old.code AND subject = old.subject;
    DELETE FROM trouble_counts WHERE code = old.code AND subject = old.subject AND entries = 0;
END;

CREATE TRIGGER trouble_ended AFTER DELETE ON troubles
BEGIN
    UPDATE trouble_counts SET entries = entries - 1 WHERE code = old.code AND subject = old.subject;
    DELETE FROM trouble_counts WHERE code = old.code AND subject = old.subject AND entries = 0;
END;

-- The families of keys that watched projects narrate under: what stands before the tick, and after it.
CREATE TABLE families (
    namespace TEXT NOT NULL,
    head      TEXT NOT NULL,
    tail      TEXT NOT NULL,
    PRIMARY KEY (namespace, head, tail)
) STRICT, WITHOUT ROWID;

-- What the latest checks found of each namespace as a whole.
CREATE TABLE checks (
    namespace     TEXT PRIMARY KEY,
    -- When the newest entry that has been checked was confirmed, and when all records last were checked.
    checked_until REAL NOT NULL DEFAULT 0,
    surveyed_at   REAL NOT NULL DEFAULT 0,
    -- The finding of the latest check, if that could not be completed.
    code          TEXT,
    cause         TEXT,
    -- Rises whenever verdicts are stored, so that older evidence cannot overwrite them.
    revision      INTEGER NOT NULL DEFAULT 0,
    -- A digest of its files' names, sizes and times, if the store was read.
    stamp         BLOB,
    -- How many live records it had, and how many of those the outbox had no copy of.
    records       INTEGER,
    uncovered     INTEGER,
    -- The room that it would take to hold the records which were given up for --max-size.
    evicted_bytes INTEGER NOT NULL DEFAULT 0,
    -- Whether its missing records are part of a loss of the whole store, or it alone is gone.
    loss          TEXT CHECK (loss IN ('emptied', 'rolled_back', 'gone', 'alone')),
    -- How many records went missing of which the outbox had no copy, until a person accepts that.
    uncopied_lost INTEGER NOT NULL DEFAULT 0,
    -- The permissions of its folder, for when that has to be made anew.
    mode          INTEGER
) STRICT, WITHOUT ROWID;

-- The writes of each minute of the last day, by what they have become since. Pruning leaves it as it is.
CREATE TABLE activity (
    minute    INTEGER PRIMARY KEY,
    recorded  INTEGER NOT NULL DEFAULT 0,
    confirmed INTEGER NOT NULL DEFAULT 0,
    rejected  INTEGER NOT NULL DEFAULT 0,
    discarded INTEGER NOT NULL DEFAULT 0,
    -- From recording to confirming: the sum, and the longest.
    seconds   REAL NOT NULL DEFAULT 0,
    slowest   REAL NOT NULL DEFAULT 0,
    -- Whether `serve` saw DuckBrain down.
    is_down   INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE TRIGGER activity_expires AFTER INSERT ON activity
BEGIN DELETE FROM activity WHERE minute < new.minute - 1500; END;

CREATE TRIGGER activity_recorded AFTER INSERT ON entries
BEGIN
    INSERT INTO activity (minute, recorded, rejected)
    VALUES (CAST(new.created_at / 60 AS INTEGER), 1, new.state = 'rejected')
    ON CONFLICT DO UPDATE SET recorded = recorded + 1, rejected = rejected + excluded.rejected;
END;

CREATE TRIGGER activity_moved AFTER UPDATE OF state ON entries
WHEN new.state = 'confirmed' OR new.state = 'rejected' OR new.state = 'discarded' OR old.state = 'rejected'
BEGIN
    UPDATE activity SET
        confirmed = confirmed + (new.state = 'confirmed'),
        rejected = rejected + (new.state = 'rejected') - (old.state = 'rejected'),
        discarded = discarded + (new.state = 'discarded'),
        seconds = seconds + (new.state = 'confirmed') * max(new.updated_at - new.created_at, 0),
        slowest = max(slowest, (new.state = 'confirmed') * (new.updated_at - new.created_at))
    WHERE minute = CAST(new.created_at / 60 AS INTEGER);
END;

-- What DuckBrain should hold: a row for each record that was confirmed or copied, which outlasts its entry.
CREATE TABLE records (
    -- AUTOINCREMENT, so that a check can tell the rows that came after its listing.
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace   TEXT NOT NULL,
    memory_id   TEXT NOT NULL,
    key         TEXT NOT NULL,
    -- Its timestamp, on DuckBrain's clock.
    stored_at   REAL NOT NULL,
    -- When it was confirmed or copied.
    known_at    REAL NOT NULL,
    -- The entry that wrote it. NULL for a copy, and once that entry has been pruned.
    entry_id    INTEGER REFERENCES entries ON DELETE SET NULL,
    -- Not NULL for a backfill: a JSON array of its tick's keys, as far as they are known.
    tick_keys   TEXT,
    -- 0 while the outbox has it only as August serves it, with altered attributes, or lacks its text.
    is_exact    INTEGER NOT NULL DEFAULT 1,
    -- It was deleted, or its key has had a later record. Such rows are the first to go at --max-size.
    is_spare    INTEGER NOT NULL DEFAULT 0,
    -- When it became known that it was deleted, and on what evidence.
    deleted_at  REAL,
    deleted_by  TEXT CHECK (deleted_by = 'request' OR deleted_by = 'tombstone' OR deleted_by = 'namespace'),
    -- What is amiss with it, and why: as a code of the judgement's, and in words.
    verdict     TEXT CHECK (verdict = 'lost' OR verdict = 'unclear' OR verdict = 'returned' OR verdict = 'stale'
                    OR verdict = 'written_off'),
    reason      TEXT,
    cause       TEXT,
    -- When it was last put back into the store.
    restored_at REAL,
    -- The entry that writes it again over HTTP, and the record which that made.
    rewrite_id  INTEGER REFERENCES entries ON DELETE SET NULL,
    restored_as TEXT,
    -- For the record of such an entry: the id and the timestamp that it had at first.
    first_id    TEXT,
    first_at    REAL,
    UNIQUE (memory_id, namespace)
) STRICT;

CREATE INDEX records_by_key ON records (namespace, key, stored_at);
CREATE INDEX records_by_namespace ON records (namespace);
-- Only a record without an entry can be pruned.
CREATE INDEX records_by_age ON records (is_spare, stored_at) WHERE entry_id IS NULL;
CREATE INDEX records_by_entry ON records (entry_id) WHERE entry_id IS NOT NULL;
CREATE INDEX records_by_rewrite ON records (rewrite_id) WHERE rewrite_id IS NOT NULL;
CREATE INDEX records_by_verdict ON records (verdict, namespace) WHERE verdict IS NOT NULL;

-- A record as lines of DuckBrain's files. While a record has its entry, its line is made from that instead.
CREATE TABLE lines (
    record_id  INTEGER PRIMARY KEY REFERENCES records ON DELETE CASCADE,
    line       BLOB,
    tombstone  BLOB,
    -- As in `records`. The text of a deleted record goes when history does, and its deletion stays known.
    deleted_at REAL
) STRICT;

CREATE INDEX lines_by_deletion ON lines (deleted_at) WHERE deleted_at IS NOT NULL;

CREATE TRIGGER record_judged AFTER UPDATE OF verdict ON records WHEN old.verdict IS NOT new.verdict
BEGIN
    INSERT INTO trouble_counts SELECT 'records_' || new.verdict, new.namespace, 1 WHERE new.verdict != 'written_off'
    ON CONFLICT DO UPDATE SET entries = entries + 1;
    UPDATE trouble_counts SET entries = entries - 1
    WHERE old.verdict IS NOT NULL AND code = 'records_' || old.verdict AND subject = old.namespace;
    DELETE FROM trouble_counts
    WHERE old.verdict IS NOT NULL AND code = 'records_' || old.verdict AND subject = old.namespace AND entries = 0;
END;

CREATE TRIGGER records_amiss_stay BEFORE DELETE ON records WHEN old.verdict != 'written_off'
BEGIN SELECT RAISE(ABORT, 'a record that is amiss cannot be forgotten'); END;

-- Every entry that a finding names, for its own trouble or for its record's.
CREATE VIEW named (entry_id, code, subject) AS
SELECT entry_id, code, subject FROM troubles
UNION ALL
SELECT entry_id, 'records_' || verdict, namespace FROM records
WHERE verdict IN ('lost', 'unclear', 'returned', 'stale') AND entry_id IS NOT NULL;

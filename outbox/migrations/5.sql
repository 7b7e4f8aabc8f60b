-- From format 4 to 5: what DuckBrain should hold gets a table of its own, and the verdicts move there.

ALTER TABLE entries ADD COLUMN tick_keys TEXT;

CREATE TABLE records (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace   TEXT NOT NULL,
    memory_id   TEXT NOT NULL,
    key         TEXT NOT NULL,
    stored_at   REAL NOT NULL,
    known_at    REAL NOT NULL,
    entry_id    INTEGER REFERENCES entries ON DELETE SET NULL,
    tick_keys   TEXT,
    is_exact    INTEGER NOT NULL DEFAULT 1,
    is_spare    INTEGER NOT NULL DEFAULT 0,
    deleted_at  REAL,
    deleted_by  TEXT CHECK (deleted_by = 'request' OR deleted_by = 'tombstone' OR deleted_by = 'namespace'),
    verdict     TEXT CHECK (verdict = 'lost' OR verdict = 'unclear' OR verdict = 'returned' OR verdict = 'stale'
                    OR verdict = 'written_off'),
    reason      TEXT,
    cause       TEXT,
    restored_at REAL,
    rewrite_id  INTEGER REFERENCES entries ON DELETE SET NULL,
    restored_as TEXT,
    first_id    TEXT,
    first_at    REAL,
    UNIQUE (memory_id, namespace)
) STRICT;

CREATE INDEX records_by_key ON records (namespace, key, stored_at);
CREATE INDEX records_by_namespace ON records (namespace);
CREATE INDEX records_by_age ON records (is_spare, stored_at) WHERE entry_id IS NULL;
CREATE INDEX records_by_entry ON records (entry_id) WHERE entry_id IS NOT NULL;
CREATE INDEX records_by_rewrite ON records (rewrite_id) WHERE rewrite_id IS NOT NULL;
CREATE INDEX records_by_verdict ON records (verdict, namespace) WHERE verdict IS NOT NULL;

CREATE TABLE lines (
    record_id  INTEGER PRIMARY KEY REFERENCES records ON DELETE CASCADE,
    line       BLOB,
    tombstone  BLOB,
    deleted_at REAL
) STRICT;

CREATE INDEX lines_by_deletion ON lines (deleted_at) WHERE deleted_at IS NOT NULL;

CREATE TRIGGER record_superseded AFTER INSERT ON records
BEGIN
    UPDATE records SET is_spare = 1 WHERE id = coalesce(
        (SELECT new.id FROM records WHERE namespace = new.namespace AND key = new.key AND stored_at > new.stored_at),
        (SELECT id FROM records WHERE namespace = new.namespace AND key = new.key AND id != new.id
            ORDER BY stored_at DESC));
END;

CREATE TRIGGER record_deleted AFTER UPDATE OF deleted_at ON records
BEGIN
    UPDATE lines SET deleted_at = new.deleted_at WHERE record_id = new.id;
    UPDATE records SET is_spare = 1, verdict = NULL, reason = NULL, cause = NULL WHERE id = new.id;
END;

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

CREATE TRIGGER record_confirmed AFTER UPDATE OF state ON entries
WHEN new.state = 'confirmed' AND new.operation != 'remove'
BEGIN
    INSERT INTO records (namespace, memory_id, key, stored_at, known_at, entry_id, tick_keys)
    VALUES (new.namespace, new.memory_id, new.key, coalesce(new.stored_at, new.updated_at), new.updated_at, new.id,
        iif(new.origin = 'backfill', coalesce(new.tick_keys, '[]'), NULL))
    ON CONFLICT DO UPDATE SET entry_id = excluded.entry_id WHERE entry_id IS NULL;
END;

CREATE TRIGGER record_rewritten AFTER INSERT ON records WHEN new.entry_id IS NOT NULL
    AND EXISTS (SELECT 1 FROM records WHERE rewrite_id = new.entry_id)
BEGIN
    -- A value that is put back on top of a late one is a record of its own, and stands in for none.
    UPDATE records SET rewrite_id = NULL, verdict = NULL, reason = NULL, cause = NULL
    WHERE rewrite_id = new.entry_id AND verdict = 'stale';
    UPDATE records SET (first_id, first_at, tick_keys) = (
        SELECT coalesce(first_id, memory_id), coalesce(first_at, stored_at), tick_keys
        FROM records WHERE rewrite_id = new.entry_id)
    WHERE id = new.id;
    UPDATE records SET first_at = NULL
    WHERE id = new.id AND (SELECT origin != 'verify' FROM entries WHERE id = new.entry_id);
    UPDATE records SET restored_as = new.memory_id, verdict = NULL, reason = NULL, cause = NULL
    WHERE rewrite_id = new.entry_id;
END;

CREATE TRIGGER record_removed AFTER UPDATE OF state, halfway ON entries
WHEN new.target_id IS NOT NULL AND (new.halfway > old.halfway OR (new.state = 'confirmed' AND NOT new.halfway))
BEGIN
    INSERT INTO records (namespace, memory_id, key, stored_at, known_at, is_exact, is_spare, deleted_at, deleted_by)
    VALUES (new.namespace, new.target_id, new.key, new.created_at, new.updated_at, 0, 1, new.updated_at, 'request')
    ON CONFLICT DO UPDATE SET deleted_at = excluded.deleted_at, deleted_by = excluded.deleted_by;
END;

CREATE VIEW named (entry_id, code, subject) AS
SELECT entry_id, code, subject FROM troubles
UNION ALL
SELECT entry_id, 'records_' || verdict, namespace FROM records
WHERE verdict IN ('lost', 'unclear', 'returned', 'stale') AND entry_id IS NOT NULL;

INSERT OR IGNORE INTO records (namespace, memory_id, key, stored_at, known_at, entry_id, tick_keys)
SELECT namespace, memory_id, key, coalesce(stored_at, updated_at), updated_at, id, iif(origin = 'backfill', '[]', NULL)
FROM entries WHERE state = 'confirmed' AND operation != 'remove' ORDER BY id;

UPDATE records SET rewrite_id = e.id, restored_as = iif(e.state = 'confirmed', e.memory_id, NULL)
FROM entries AS e WHERE e.restores = records.entry_id AND e.state NOT IN ('rejected', 'discarded');

UPDATE records SET first_id = chain.first_id, first_at = chain.first_at, tick_keys = chain.tick_keys
FROM (
    WITH RECURSIVE chain AS (
        SELECT rewrite_id, memory_id AS first_id, stored_at AS first_at, tick_keys FROM records
        WHERE rewrite_id IS NOT NULL AND (SELECT restores IS NULL FROM entries WHERE id = entry_id)
        UNION ALL
        SELECT r.rewrite_id, chain.first_id, chain.first_at, chain.tick_keys
        FROM chain JOIN records AS r ON r.entry_id = chain.rewrite_id WHERE r.rewrite_id IS NOT NULL)
    SELECT * FROM chain) AS chain
WHERE chain.rewrite_id = records.entry_id;

-- Earlier releases wrote off a superseded record by themselves. Only a person's or a caller's word stands.
UPDATE records SET verdict = 'written_off', cause = 'its loss was accepted'
WHERE entry_id IN (
    SELECT entry_id FROM history WHERE action = 'write_off' AND coalesce(cause, '') NOT LIKE 'its record is lost%');

INSERT INTO records (namespace, memory_id, key, stored_at, known_at, is_exact, is_spare, deleted_at, deleted_by)
SELECT namespace, target_id, key, created_at, updated_at, 0, 1, updated_at, 'request' FROM entries AS e
WHERE target_id IS NOT NULL AND (state = 'confirmed' OR halfway)
    AND NOT (operation = 'remove' AND EXISTS (SELECT 1 FROM history WHERE entry_id = e.id AND action = 'write_off'))
ON CONFLICT DO UPDATE SET deleted_at = excluded.deleted_at, deleted_by = excluded.deleted_by;

-- MCP answers a refusal with 200 too, so its removals stay in doubt.
UPDATE records SET deleted_at = r.at, deleted_by = iif(r.memory_id IS NULL, 'namespace', 'request')
FROM removals AS r
WHERE r.status < 300 AND r.how NOT LIKE '%MCP%' AND deleted_at IS NULL AND (r.memory_id = records.memory_id
    OR (r.namespace = records.namespace AND records.entry_id <= r.entry_id AND known_at <= r.at));

UPDATE records SET verdict = substr(t.code, length('records_') + 1), cause = t.cause
FROM troubles AS t JOIN entries AS e ON e.id = t.entry_id
WHERE t.code LIKE 'records%' AND e.memory_id = records.memory_id AND e.namespace = records.namespace;
DELETE FROM troubles WHERE code LIKE 'records%';

-- The default retention now keeps live records, and one that is given does not.
DELETE FROM settings WHERE name = 'retention' AND value = 30 * 86400;

DROP TRIGGER loss_written_off;
DROP TRIGGER trouble_mended;
CREATE TEMP TABLE earlier_troubles AS SELECT entry_id, code, subject, at, key, namespace, streak FROM troubles;
DROP TABLE troubles;
CREATE TABLE troubles (
    entry_id  INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE,
    code      TEXT NOT NULL,
    subject   TEXT NOT NULL,
    at        REAL NOT NULL,
    key       TEXT,
    namespace TEXT,
    streak    BLOB
) STRICT;

CREATE INDEX troubles_by_code ON troubles (code, subject, at);
CREATE INDEX troubles_by_key ON troubles (key, namespace) WHERE key IS NOT NULL;
CREATE INDEX troubles_by_streak ON troubles (streak, code) WHERE streak IS NOT NULL;

INSERT INTO troubles SELECT * FROM earlier_troubles;
DROP TABLE earlier_troubles;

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

CREATE TRIGGER trouble_mended AFTER UPDATE OF state ON entries
WHEN new.state = 'confirmed' AND EXISTS (SELECT 1 FROM troubles)
BEGIN
    UPDATE troubles SET streak = NULL WHERE streak = new.credential_id;
    DELETE FROM troubles WHERE code IN ('credential_refused', 'refused_in_a_row', 'writes_refused')
        AND entry_id IN (
            SELECT id FROM entries WHERE target_id = new.target_id AND new.operation IN (operation, 'remove'));
    UPDATE troubles SET subject = 'overtaken', key = NULL
    WHERE key = new.key AND namespace IN (new.namespace, '')
        AND (SELECT state = 'parked' AND position < new.position FROM entries WHERE id = entry_id);
    DELETE FROM troubles WHERE key = new.key AND namespace IN (new.namespace, '') AND (
        SELECT position < new.position AND (operation = 'remove') = (new.operation = 'remove')
        FROM entries WHERE id = entry_id);
    DELETE FROM troubles WHERE entry_id IN (
        SELECT t.entry_id FROM narrations AS n CROSS JOIN troubles AS t CROSS JOIN entries AS e
        WHERE n.entry_id = new.id AND t.key = '' AND t.namespace = new.namespace AND e.id = t.entry_id
            AND new.operation != 'remove' AND tick != '' AND e.key || '/' GLOB '*[^0-9]' || tick || '[^0-9]*');
END;

CREATE TEMP TABLE earlier_checks AS SELECT * FROM checks;
DROP TABLE checks;
CREATE TABLE checks (
    namespace     TEXT PRIMARY KEY,
    checked_until REAL NOT NULL DEFAULT 0,
    surveyed_at   REAL NOT NULL DEFAULT 0,
    code          TEXT,
    cause         TEXT,
    revision      INTEGER NOT NULL DEFAULT 0,
    stamp         BLOB,
    records       INTEGER,
    uncovered     INTEGER,
    evicted_bytes INTEGER NOT NULL DEFAULT 0,
    loss          TEXT CHECK (loss IN ('emptied', 'rolled_back', 'gone', 'alone')),
    uncopied_lost INTEGER NOT NULL DEFAULT 0,
    mode          INTEGER
) STRICT, WITHOUT ROWID;

INSERT INTO checks (namespace, checked_until, surveyed_at, code, cause) SELECT * FROM earlier_checks;
DROP TABLE earlier_checks;

DROP TABLE replays;
ALTER TABLE credits ADD COLUMN is_waiting INTEGER NOT NULL DEFAULT 0;

-- The entries with a send that was given up, and may land all the same.
CREATE INDEX history_of_given_up ON history (entry_id) WHERE action = 'miss' OR action = 'force' OR action = 'discard';

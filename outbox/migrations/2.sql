-- From format 1 to 2. `schema.sql` explains each part.

DROP VIEW removed;
DROP TRIGGER tallied;
DROP TRIGGER count_deleted;
DROP TRIGGER credential_accepted;

ALTER TABLE entries ADD COLUMN cause_code TEXT;
ALTER TABLE entries ADD COLUMN
    operation TEXT NOT NULL DEFAULT 'create' CHECK (operation IN ('create', 'replace', 'remove'));
ALTER TABLE entries ADD COLUMN target_id TEXT;
ALTER TABLE entries ADD COLUMN halfway INTEGER NOT NULL DEFAULT 0 CHECK (halfway IN (0, 1));
ALTER TABLE entries ADD COLUMN sent_date REAL;
ALTER TABLE entries ADD COLUMN call_id BLOB;
ALTER TABLE history ADD COLUMN cause_code TEXT;
ALTER TABLE credits ADD COLUMN times INTEGER NOT NULL DEFAULT 1;
ALTER TABLE accepted ADD COLUMN bytes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE accepted ADD COLUMN last_pruned INTEGER;

UPDATE entries SET cause_code = code_of_text(state, cause) WHERE cause IS NOT NULL;
UPDATE history SET cause_code = code_of_text(state, cause) WHERE cause IS NOT NULL;
UPDATE accepted SET bytes = used.bytes
FROM (SELECT credential_id, sum(size) AS bytes FROM entries GROUP BY credential_id) AS used
WHERE used.credential_id = accepted.credential_id;

CREATE INDEX entries_by_call ON entries (call_id) WHERE call_id IS NOT NULL;
CREATE INDEX entries_by_target ON entries (target_id) WHERE target_id IS NOT NULL;
CREATE INDEX accepted_unused ON accepted (last_pruned) WHERE bytes = 0;

CREATE TABLE answers (
    credential_id BLOB NOT NULL,
    request       TEXT NOT NULL,
    result        BLOB NOT NULL,
    UNIQUE (credential_id, request)
) STRICT;

CREATE TABLE originals (
    entry_id INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE,
    record   BLOB NOT NULL,
    remnant  TEXT
) STRICT;

CREATE TABLE replays (
    key           TEXT NOT NULL,
    namespace     TEXT NOT NULL,
    credential_id BLOB NOT NULL,
    until         REAL NOT NULL,
    PRIMARY KEY (key, namespace, credential_id)
) STRICT, WITHOUT ROWID;

CREATE VIEW removers AS
SELECT * FROM entries
WHERE target_id IS NOT NULL
    AND (halfway OR (first_sent_at IS NOT NULL AND (state != 'rejected' OR operation = 'remove')));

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

CREATE TRIGGER tallied INSTEAD OF INSERT ON tally
BEGIN
    UPDATE counts
    SET entries = entries + new.sign, bytes = bytes + new.sign * new.size, last_at = coalesce(new.at, last_at)
    WHERE state = new.state;
    INSERT INTO strangers
    SELECT new.credential_id, new.state IN ('confirmed', 'rejected', 'discarded'), new.sign * new.size
    WHERE new.credential_id NOT IN (SELECT credential_id FROM accepted)
    ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
    DELETE FROM strangers WHERE credential_id = new.credential_id AND bytes = 0;
END;

CREATE TRIGGER count_deleted AFTER DELETE ON entries
BEGIN
    INSERT INTO tally VALUES (-1, old.state, old.size, old.credential_id, NULL);
    UPDATE accepted SET bytes = bytes - old.size, last_pruned = old.id WHERE credential_id = old.credential_id;
    DELETE FROM accepted WHERE credential_id IN (
        SELECT credential_id FROM accepted WHERE bytes = 0 ORDER BY last_pruned DESC LIMIT -1 OFFSET 32);
END;

CREATE TRIGGER credential_accepted AFTER UPDATE OF state ON entries
WHEN (new.state = 'confirmed' OR (old.state = 'unknown' AND new.state = 'posted'))
    AND new.credential_id NOT IN (SELECT credential_id FROM accepted)
BEGIN
    INSERT INTO accepted (credential_id, bytes)
    SELECT new.credential_id, coalesce(sum(bytes), 0) FROM strangers WHERE credential_id = new.credential_id;
    DELETE FROM strangers WHERE credential_id = new.credential_id;
END;

CREATE TRIGGER credential_used AFTER INSERT ON entries
BEGIN UPDATE accepted SET bytes = bytes + new.size WHERE credential_id = new.credential_id; END;

CREATE TRIGGER credential_changed AFTER UPDATE OF credential_id ON entries
BEGIN
    UPDATE accepted SET bytes = bytes - old.size WHERE credential_id = old.credential_id;
    UPDATE accepted SET bytes = bytes + new.size WHERE credential_id = new.credential_id;
END;

CREATE TABLE troubles (
    entry_id  INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE,
    code      TEXT NOT NULL,
    subject   TEXT NOT NULL,
    at        REAL NOT NULL,
    key       TEXT,
    namespace TEXT,
    streak    BLOB,
    cause     TEXT,
    remedy    TEXT
) STRICT;

CREATE INDEX troubles_by_code ON troubles (code, subject, at);
CREATE INDEX troubles_by_key ON troubles (key, namespace) WHERE key IS NOT NULL;
CREATE INDEX troubles_by_streak ON troubles (streak, code) WHERE streak IS NOT NULL;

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

CREATE TABLE families (
    namespace TEXT NOT NULL,
    head      TEXT NOT NULL,
    tail      TEXT NOT NULL,
    PRIMARY KEY (namespace, head, tail)
) STRICT, WITHOUT ROWID;

CREATE VIEW narrations (entry_id, tick) AS
SELECT id, substr(key, length(head) + 1, length(key) - length(head) - length(tail)) AS tick
FROM entries CROSS JOIN families USING (namespace)
WHERE key = head || tick || tail AND tick NOT GLOB '*/*';

CREATE VIEW labelled AS
SELECT *, (
    SELECT iif(credential_id = x'', 'none', lower(hex(substr(credential_id, 1, 4))))
    FROM accepted WHERE credential_id = e.credential_id) AS label
FROM entries AS e;

CREATE VIEW troubled (entry_id, is_news) AS SELECT NULL, NULL WHERE 0;

CREATE TRIGGER trouble_noted INSTEAD OF INSERT ON troubled
BEGIN
    INSERT INTO troubles (entry_id, code, subject, at, key, namespace)
    SELECT id,
        iif(label IS NULL AND origin = 'caller' AND cause_code IN ('credential_refused', 'refused')
                AND EXISTS (SELECT 1 FROM history WHERE entry_id = e.id
                    AND action IN ('send', 'wait') AND at = created_at)
                AND NOT EXISTS (SELECT 1 FROM history WHERE entry_id = e.id
                    AND (action IN ('retry', 'force') AND cause_code IS NULL
                        OR cause_code NOT IN (e.cause_code, 'throttled', 'waiting'))),
            'strangers_parked', 'entries_parked'),
        CASE
            WHEN cause_code = 'overtaken' OR (is_unsent AND EXISTS (
                SELECT 1 FROM entries INDEXED BY entries_by_key
                WHERE key = e.key AND position > e.position AND e.namespace IN (namespace, '')
                    AND state = 'confirmed')) THEN 'overtaken'
            WHEN cause_code IN ('credential_refused', 'read_denied', 'secret_lost')
                THEN coalesce(label, 'strangers')
            ELSE 'other' END,
        updated_at, iif(is_unsent, nullif(key, ''), NULL), namespace
    FROM (SELECT *, parked_from = 'pending' AND (operation = 'create' OR halfway) AS is_unsent FROM labelled) AS e
    WHERE id = new.entry_id AND state = 'parked';

    INSERT INTO troubles (entry_id, code, subject, at, key, namespace, streak)
    SELECT id, code,
        CASE code
            WHEN 'credential_refused' THEN label
            WHEN 'narration_refused' THEN namespace
            ELSE iif(label IS NULL, 'strangers', 'known') END,
        updated_at, iif(cause_code = 'wrong_key', '', nullif(key, '')), namespace,
        iif(label IS NOT NULL AND new.is_news, credential_id, NULL)
    FROM (
        SELECT *, CASE
            WHEN label IS NULL THEN 'writes_refused'
            WHEN cause_code = 'credential_refused' THEN 'credential_refused'
            WHEN cause_code = 'wrong_key' OR EXISTS (SELECT 1 FROM narrations WHERE entry_id = e.id)
                OR (key = '' AND namespace IN (SELECT namespace FROM families)) THEN 'narration_refused'
            ELSE 'writes_refused' END AS code
        FROM labelled AS e
        WHERE id = new.entry_id AND state = 'rejected'
            AND cause_code NOT IN ('key_taken', 'obsolete', 'not_carried_out', 'other'));

    UPDATE troubles SET code = 'refused_in_a_row', subject = (SELECT label FROM labelled WHERE id = new.entry_id)
    WHERE streak = (SELECT streak FROM troubles WHERE entry_id = new.entry_id) AND code = 'writes_refused'
        AND EXISTS (SELECT 1 FROM troubles
            WHERE streak = (SELECT streak FROM troubles WHERE entry_id = new.entry_id) LIMIT 1 OFFSET 4);
END;

CREATE TRIGGER refused_at_once AFTER INSERT ON entries WHEN new.state = 'rejected'
BEGIN INSERT INTO troubled VALUES (new.id, 1); END;

CREATE TRIGGER trouble_moved AFTER UPDATE OF state ON entries
WHEN old.state IN ('parked', 'rejected') OR new.state IN ('parked', 'rejected')
BEGIN
    DELETE FROM troubles WHERE entry_id = new.id;
    INSERT INTO troubled VALUES (new.id, 1);
END;

CREATE TRIGGER trouble_mended AFTER UPDATE OF state ON entries
WHEN new.state = 'confirmed' AND EXISTS (SELECT 1 FROM troubles)
BEGIN
    UPDATE troubles SET streak = NULL WHERE streak = new.credential_id;
    DELETE FROM troubles WHERE entry_id = new.restores;
    DELETE FROM troubles WHERE code IN ('records_returned', 'credential_refused', 'refused_in_a_row', 'writes_refused')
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

CREATE TRIGGER loss_written_off AFTER INSERT ON history WHEN new.action = 'write_off'
BEGIN DELETE FROM troubles WHERE entry_id = new.entry_id; END;

CREATE TABLE waiters (
    credit   INTEGER PRIMARY KEY,
    entry_id INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE,
    until    REAL NOT NULL
) STRICT;

CREATE TABLE checks (
    namespace     TEXT PRIMARY KEY,
    checked_until REAL NOT NULL,
    surveyed_at   REAL NOT NULL,
    code          TEXT,
    cause         TEXT
) STRICT, WITHOUT ROWID;

-- Format 1 does not tell which refusals came in a row.
INSERT INTO troubled
SELECT id, 0 FROM entries AS e
WHERE state = 'parked' OR (state = 'rejected' AND NOT EXISTS (
    SELECT 1 FROM entries INDEXED BY entries_by_key
    WHERE key = e.key AND position > e.position AND e.namespace IN (namespace, '') AND state = 'confirmed'));

CREATE TABLE activity (
    minute    INTEGER PRIMARY KEY,
    recorded  INTEGER NOT NULL DEFAULT 0,
    confirmed INTEGER NOT NULL DEFAULT 0,
    rejected  INTEGER NOT NULL DEFAULT 0,
    discarded INTEGER NOT NULL DEFAULT 0,
    seconds   REAL NOT NULL DEFAULT 0,
    slowest   REAL NOT NULL DEFAULT 0,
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

CREATE INDEX entries_by_finish ON entries (updated_at)
WHERE state = 'confirmed' OR state = 'rejected' OR state = 'discarded';
CREATE INDEX entries_by_cause ON entries (cause_code) WHERE cause_code IS NOT NULL;

INSERT INTO activity (minute, recorded, confirmed, rejected, discarded, seconds, slowest)
SELECT CAST(created_at / 60 AS INTEGER), count(*),
    sum(state = 'confirmed'), sum(state = 'rejected'), sum(state = 'discarded'),
    sum((state = 'confirmed') * max(updated_at - created_at, 0)),
    max((state = 'confirmed') * max(updated_at - created_at, 0))
FROM entries WHERE created_at > (SELECT max(created_at) FROM entries) - 86400 GROUP BY 1;

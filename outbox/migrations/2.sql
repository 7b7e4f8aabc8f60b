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
ALTER TABLE history ADD COLUMN cause_code TEXT;
ALTER TABLE credits ADD COLUMN times INTEGER NOT NULL DEFAULT 1;
ALTER TABLE accepted ADD COLUMN bytes INTEGER NOT NULL DEFAULT 0;
ALTER TABLE accepted ADD COLUMN last_pruned INTEGER;

UPDATE entries SET cause_code = code_of_text(state, cause) WHERE cause IS NOT NULL;
UPDATE history SET cause_code = code_of_text(state, cause) WHERE cause IS NOT NULL;
UPDATE accepted SET bytes = used.bytes
FROM (SELECT credential_id, sum(size) AS bytes FROM entries GROUP BY credential_id) AS used
WHERE used.credential_id = accepted.credential_id;

CREATE INDEX entries_by_target ON entries (target_id) WHERE target_id IS NOT NULL;
CREATE INDEX accepted_unused ON accepted (last_pruned) WHERE bytes = 0;

CREATE TABLE originals (
    entry_id INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE,
    record   BLOB NOT NULL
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

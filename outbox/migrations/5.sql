-- What formats 1 to 4 lack: the records that DuckBrain should hold. The verdicts move there from `troubles`.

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

-- A deletion ends a write-off.
UPDATE records SET is_spare = 1, verdict = NULL, cause = NULL WHERE deleted_at IS NOT NULL;
UPDATE records AS r SET is_spare = 1 WHERE EXISTS (
    SELECT 1 FROM records WHERE namespace = r.namespace AND key = r.key AND (stored_at, id) > (r.stored_at, r.id));

UPDATE records SET verdict = substr(t.code, length('records_') + 1), cause = t.cause
FROM earlier_troubles AS t JOIN entries AS e ON e.id = t.entry_id
WHERE t.code LIKE 'records%' AND e.memory_id = records.memory_id AND e.namespace = records.namespace;
DELETE FROM troubles WHERE code LIKE 'records%';
DELETE FROM trouble_counts WHERE code LIKE 'records%';
INSERT INTO trouble_counts
SELECT 'records_' || verdict, namespace, count(*) FROM records WHERE verdict != 'written_off' GROUP BY 1, 2;

-- The default retention now keeps live records, and one that is given does not.
DELETE FROM settings WHERE name = 'retention' AND value = 30 * 86400;

DELETE FROM settings WHERE name = 'disorder';
DROP TABLE IF EXISTS replays;

-- What format 1 lacks: the codes of causes, the bytes of each credential, and the recent activity.

UPDATE entries SET cause_code = code_of_text(state, cause) WHERE cause IS NOT NULL;
UPDATE history SET cause_code = code_of_text(state, cause) WHERE cause IS NOT NULL;
UPDATE accepted SET bytes = used.bytes
FROM (SELECT credential_id, sum(size) AS bytes FROM entries GROUP BY credential_id) AS used
WHERE used.credential_id = accepted.credential_id;

INSERT INTO activity (minute, recorded, confirmed, rejected, discarded, seconds, slowest)
SELECT CAST(created_at / 60 AS INTEGER), count(*),
    sum(state = 'confirmed'), sum(state = 'rejected'), sum(state = 'discarded'),
    sum((state = 'confirmed') * max(updated_at - created_at, 0)),
    max((state = 'confirmed') * max(updated_at - created_at, 0))
FROM entries WHERE created_at > (SELECT max(created_at) FROM entries) - 86400 GROUP BY 1;

-- It has no verdicts for `5.sql` to take over.
CREATE TEMP TABLE earlier_troubles (entry_id, code, cause);

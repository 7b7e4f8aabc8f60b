-- From format 2 to 3.

CREATE INDEX entries_by_block ON entries (id / 4096, key, namespace);

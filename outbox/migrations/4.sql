-- From format 3 to 4.

CREATE INDEX entries_by_namespace_block ON entries (id / 4096, namespace, key);

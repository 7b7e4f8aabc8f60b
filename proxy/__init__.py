"""A write-ahead proxy for DuckBrain.

`docs/how-it-works.md` explains entries, looks, repeats and credits. The code has these words of its own:

courier         the worker that carries out the protocol's actions
driver          the leader: the one process that delivers an outbox's entries
sweeper         finds open entries at a start, and after another process's change
janitor         prunes finished entries
desk, door      admission: records a request and has its caller wait; its lock for one key
trip, delivery  one task's bookkeeping; what that shares with callers
parcel          a parsed request; a *submission* is that with its credential and options
errand          a command's write; the *handover* takes it to whichever process drives
link, pacer     DuckBrain's health; the rate limiter, whose permit is a *turn*
lane            a partition: the entries of one namespace and credential
glance          a shared read-back, which can confirm and never disprove
stranger        a credential that DuckBrain has never accepted
dialect         how REST or MCP spells a write
"""

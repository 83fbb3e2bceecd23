-- Format version 1. A row of `parcels` is a chunk: one tenant's events for one sink, as newline-terminated JSON.
-- Times are epoch milliseconds; `received` is that of the oldest event.
CREATE TABLE parcels (
    id INTEGER PRIMARY KEY,
    sink TEXT NOT NULL,
    tenant TEXT NOT NULL,
    due INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    received INTEGER NOT NULL,
    events INTEGER NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX parcels_by_turn ON parcels (sink, tenant, due);
CREATE INDEX parcels_by_age ON parcels (sink, received);

CREATE TABLE letters (
    serial INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL,
    sink TEXT NOT NULL,
    tenant TEXT NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (id, sink)
);

-- Usage counters, which avoid scanning a backlog. `room` is the quota kind. The empty tenant holds a sink's total.
CREATE TABLE usage (
    room TEXT NOT NULL,
    sink TEXT NOT NULL,
    tenant TEXT NOT NULL,
    items INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    PRIMARY KEY (room, sink, tenant)
) WITHOUT ROWID;

PRAGMA user_version = 1;

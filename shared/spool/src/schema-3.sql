-- From format version 2 to 3. No statement reads the rows, so the time does not depend on the backlog. The indexes keep
-- their names for that reason.
ALTER TABLE parcels RENAME TO chunks;
ALTER TABLE chunks RENAME COLUMN events TO event_count;
ALTER TABLE chunks RENAME COLUMN inflated TO uncompressed_size;
ALTER TABLE chunks RENAME COLUMN attempts TO backoff_exponent;
ALTER TABLE chunks ADD COLUMN attempts INTEGER NOT NULL DEFAULT 0;
ALTER TABLE letters RENAME TO dead_letters;
ALTER TABLE usage RENAME COLUMN room TO quota;
UPDATE usage SET quota = 'dead_letters' WHERE quota = 'letters';

-- CRC-32s, defined in `row.rs`. They are NULL until the backfill reaches a row of an earlier version.
ALTER TABLE chunks ADD COLUMN header_checksum INTEGER;
ALTER TABLE chunks ADD COLUMN body_checksum INTEGER;
ALTER TABLE dead_letters ADD COLUMN header_checksum INTEGER;
ALTER TABLE dead_letters ADD COLUMN body_checksum INTEGER;

-- The progress of each incremental scan: the checksum backfill, or a salvage.
CREATE TABLE cursors (name TEXT PRIMARY KEY, next_id INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO cursors SELECT 'backfill/chunks', 0 WHERE EXISTS (SELECT 1 FROM chunks);
INSERT INTO cursors SELECT 'backfill/dead_letters', 0 WHERE EXISTS (SELECT 1 FROM dead_letters);

PRAGMA user_version = 3;

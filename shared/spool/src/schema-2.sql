-- From format version 1 to 2. Where `inflated` is set, it is the uncompressed size of `body`, an LZ4 block.
-- A negative `due` marks a repartitioned chunk, and is its sequence number in the queue.
ALTER TABLE parcels ADD COLUMN inflated INTEGER;

PRAGMA user_version = 2;

-- Whether the agent is isolated and its project has a checkpoint.
ALTER TABLE runs ADD COLUMN contained BIGINT NOT NULL DEFAULT 0;
-- The config file that `tollgate run` was given, for `learn` to add to.
ALTER TABLE runs ADD COLUMN config TEXT;

-- Compressed objects that hold a real key, by a hash of their URL and ETag.
CREATE TABLE objects_with_keys (id TEXT PRIMARY KEY, found_at BIGINT NOT NULL);

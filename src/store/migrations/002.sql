-- Whether the agent is isolated and its project has a checkpoint.
ALTER TABLE runs ADD COLUMN contained BIGINT NOT NULL DEFAULT 0;

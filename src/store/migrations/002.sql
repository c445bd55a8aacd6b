-- Whether the agent is isolated and its project has a checkpoint.
ALTER TABLE runs ADD COLUMN contained BIGINT NOT NULL DEFAULT 0;
-- The config file that `tollgate run` was given, for `learn` to add to.
ALTER TABLE runs ADD COLUMN config TEXT;

-- Compressed objects that hold a real key, by a hash of their URL and ETag.
CREATE TABLE objects_with_keys (id TEXT PRIMARY KEY, found_at BIGINT NOT NULL);

-- Tokens that hosts have issued to active runs, by a hash of the run's token, the host and the token.
CREATE TABLE issued_tokens (id TEXT PRIMARY KEY, run TEXT NOT NULL, issued_at BIGINT NOT NULL);
CREATE INDEX issued_tokens_by_run ON issued_tokens (run, issued_at);

-- The processes that were started with a next store key, and a hash of that key.
CREATE TABLE next_keys (process TEXT PRIMARY KEY, fingerprint TEXT NOT NULL);
-- Hashes of the store keys that were rotated away. A process that still seals with one cannot write.
CREATE TABLE retired_keys (fingerprint TEXT PRIMARY KEY);
-- One row: what the policy of `serve` was when a replica last started or reloaded.
CREATE TABLE gateway_policy (outline TEXT NOT NULL);

-- The sealed arguments of the tool calls in the record `seq`, which has their digest. They can be erased.
CREATE TABLE tool_arguments (seq INTEGER PRIMARY KEY, run TEXT NOT NULL, at BIGINT NOT NULL, sealed BLOB NOT NULL);
CREATE INDEX tool_arguments_by_run ON tool_arguments (run, at);
CREATE INDEX tool_arguments_by_age ON tool_arguments (at);

-- Whether an approved call was sent. As a column of `approvals` it would lie behind the request.
CREATE TABLE deliveries (approval TEXT PRIMARY KEY, delivery TEXT NOT NULL);
-- How far the approval had come when its Slack message was last written.
ALTER TABLE notices ADD COLUMN stage TEXT;

-- The directory that the agent works in, as its launcher names it.
ALTER TABLE runs ADD COLUMN project TEXT;

-- Approvals for always. They outlive the approval and the run that they came from.
CREATE TABLE project_grants (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    project TEXT NOT NULL,
    covers TEXT NOT NULL,
    rules TEXT NOT NULL,
    approval TEXT NOT NULL,
    decision TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    used_at BIGINT
);
-- One row for each thing that a grant covers: a hash of the owner, the project, the rule and the kind of call.
CREATE TABLE project_grant_keys (key BLOB NOT NULL, id TEXT NOT NULL, PRIMARY KEY (key, id));

CREATE TABLE run_labels (run TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (run, key));
CREATE INDEX run_labels_by_value ON run_labels (key, value, run);
CREATE TABLE run_commands (run TEXT PRIMARY KEY, sealed_line BLOB NOT NULL);
CREATE INDEX runs_in_order ON runs ((ended_at IS NULL), created_at, id);
CREATE INDEX runs_by_project ON runs (project, created_at);

-- One row: the last record of the audit log that reports include.
CREATE TABLE report_cursor (seq BIGINT NOT NULL);
INSERT INTO report_cursor VALUES (0);

-- The report of spend, summed from the audit log. Retention leaves it. Text is empty where there is no value.
CREATE TABLE spend_days (
    day TEXT NOT NULL,
    root TEXT NOT NULL,
    run TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    calls BIGINT NOT NULL,
    spent BIGINT NOT NULL,
    estimated BIGINT NOT NULL,
    notional BIGINT NOT NULL,
    notional_spent BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    cache_read_tokens BIGINT NOT NULL,
    cache_write_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    PRIMARY KEY (day, root, run, provider, model)
) WITHOUT ROWID;
-- The calls of the last few days, for a report that begins or ends within a day.
CREATE TABLE spend_calls (
    at BIGINT NOT NULL,
    day TEXT NOT NULL,
    root TEXT NOT NULL,
    run TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    calls BIGINT NOT NULL,
    spent BIGINT NOT NULL,
    estimated BIGINT NOT NULL,
    notional BIGINT NOT NULL,
    notional_spent BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    cache_read_tokens BIGINT NOT NULL,
    cache_write_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL
);
CREATE INDEX spend_calls_by_time ON spend_calls (at);
CREATE TABLE spend_runs (
    run TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    profile TEXT NOT NULL,
    project TEXT NOT NULL,
    labels TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE spend_labels (
    run TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (run, key)
) WITHOUT ROWID;
-- What the ledger had at the upgrade. Each earlier record takes its cost from here as it is summed, which leaves the
-- spend whose records retention had removed.
CREATE TABLE spend_carried (
    account TEXT NOT NULL,
    day TEXT NOT NULL,
    spent BIGINT NOT NULL,
    PRIMARY KEY (account, day)
);
INSERT INTO spend_carried SELECT account, period, spent FROM period_spend WHERE LENGTH(period) = 10;

CREATE INDEX period_spend_by_period ON period_spend (period);
-- A daily or monthly budget has passed 80%. `run` is the root run whose terminal says so.
CREATE TABLE budget_warnings (
    id TEXT PRIMARY KEY,
    account TEXT NOT NULL,
    period TEXT NOT NULL,
    budget BIGINT NOT NULL,
    spent BIGINT NOT NULL,
    at BIGINT NOT NULL,
    run TEXT,
    UNIQUE (period, account, budget)
);
CREATE INDEX budget_warnings_by_run ON budget_warnings (run);
-- The warnings that Slack or a webhook is still to be told.
CREATE TABLE budget_notices (
    warning TEXT NOT NULL,
    destination TEXT NOT NULL,
    attempts BIGINT NOT NULL,
    due_at BIGINT NOT NULL,
    PRIMARY KEY (warning, destination)
);

-- The index of the audit log: which records of a block have a term, such as a host, and when they were made.
CREATE TABLE audit_terms (
    term BLOB NOT NULL,
    block BIGINT NOT NULL,
    last_seq BIGINT NOT NULL,
    members BLOB NOT NULL,
    PRIMARY KEY (term, block)
) WITHOUT ROWID;
CREATE INDEX audit_terms_by_age ON audit_terms (last_seq);
CREATE TABLE audit_times (
    block INTEGER PRIMARY KEY,
    last_seq BIGINT NOT NULL,
    earliest BIGINT NOT NULL,
    latest BIGINT NOT NULL,
    spans BLOB NOT NULL
);

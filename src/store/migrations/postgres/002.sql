-- The tables of ../002.sql, which explains them. The collation makes text sort as it does in SQLite.

ALTER TABLE runs ADD COLUMN contained BIGINT NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN config TEXT COLLATE "C";

CREATE TABLE objects_with_keys (id TEXT COLLATE "C" PRIMARY KEY, found_at BIGINT NOT NULL);

CREATE TABLE issued_tokens (id TEXT COLLATE "C" PRIMARY KEY, run TEXT COLLATE "C" NOT NULL, issued_at BIGINT NOT NULL);
CREATE INDEX issued_tokens_by_run ON issued_tokens (run, issued_at);

CREATE TABLE next_keys (process TEXT COLLATE "C" PRIMARY KEY, fingerprint TEXT COLLATE "C" NOT NULL);
CREATE TABLE retired_keys (fingerprint TEXT COLLATE "C" PRIMARY KEY);
CREATE TABLE gateway_policy (outline TEXT COLLATE "C" NOT NULL);

CREATE TABLE tool_arguments (seq BIGINT PRIMARY KEY, run TEXT COLLATE "C" NOT NULL, at BIGINT NOT NULL, sealed BYTEA NOT NULL);
CREATE INDEX tool_arguments_by_run ON tool_arguments (run, at);
CREATE INDEX tool_arguments_by_age ON tool_arguments (at);

CREATE TABLE deliveries (approval TEXT COLLATE "C" PRIMARY KEY, delivery TEXT COLLATE "C" NOT NULL);
ALTER TABLE notices ADD COLUMN stage TEXT COLLATE "C";

ALTER TABLE runs ADD COLUMN project TEXT COLLATE "C";

CREATE TABLE project_grants (
    id TEXT COLLATE "C" PRIMARY KEY,
    owner TEXT COLLATE "C" NOT NULL,
    project TEXT COLLATE "C" NOT NULL,
    covers TEXT COLLATE "C" NOT NULL,
    rules TEXT COLLATE "C" NOT NULL,
    approval TEXT COLLATE "C" NOT NULL,
    decision TEXT COLLATE "C" NOT NULL,
    created_at BIGINT NOT NULL,
    used_at BIGINT
);
CREATE TABLE project_grant_keys (key BYTEA NOT NULL, id TEXT COLLATE "C" NOT NULL, PRIMARY KEY (key, id));

CREATE TABLE run_labels (run TEXT COLLATE "C" NOT NULL, key TEXT COLLATE "C" NOT NULL, value TEXT COLLATE "C" NOT NULL, PRIMARY KEY (run, key));
CREATE INDEX run_labels_by_value ON run_labels (key, value, run);
CREATE TABLE run_commands (run TEXT COLLATE "C" PRIMARY KEY, sealed_line BYTEA NOT NULL);
CREATE INDEX runs_in_order ON runs ((ended_at IS NULL), created_at, id);
-- A path can be longer than a B-tree can index.
CREATE INDEX runs_by_project ON runs USING HASH (project);

CREATE TABLE report_cursor (seq BIGINT NOT NULL);
INSERT INTO report_cursor VALUES (0);

CREATE TABLE spend_days (
    day TEXT COLLATE "C" NOT NULL,
    root TEXT COLLATE "C" NOT NULL,
    run TEXT COLLATE "C" NOT NULL,
    provider TEXT COLLATE "C" NOT NULL,
    model TEXT COLLATE "C" NOT NULL,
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
);
CREATE TABLE spend_calls (
    at BIGINT NOT NULL,
    day TEXT COLLATE "C" NOT NULL,
    root TEXT COLLATE "C" NOT NULL,
    run TEXT COLLATE "C" NOT NULL,
    provider TEXT COLLATE "C" NOT NULL,
    model TEXT COLLATE "C" NOT NULL,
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
    run TEXT COLLATE "C" PRIMARY KEY,
    owner TEXT COLLATE "C" NOT NULL,
    profile TEXT COLLATE "C" NOT NULL,
    project TEXT COLLATE "C" NOT NULL,
    labels TEXT COLLATE "C" NOT NULL
);
CREATE TABLE spend_labels (
    run TEXT COLLATE "C" NOT NULL,
    key TEXT COLLATE "C" NOT NULL,
    value TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (run, key)
);
CREATE TABLE spend_carried (
    account TEXT COLLATE "C" NOT NULL,
    day TEXT COLLATE "C" NOT NULL,
    spent BIGINT NOT NULL,
    PRIMARY KEY (account, day)
);
INSERT INTO spend_carried SELECT account, period, spent FROM period_spend WHERE LENGTH(period) = 10;

CREATE INDEX period_spend_by_period ON period_spend (period);
CREATE TABLE budget_warnings (
    id TEXT COLLATE "C" PRIMARY KEY,
    account TEXT COLLATE "C" NOT NULL,
    period TEXT COLLATE "C" NOT NULL,
    budget BIGINT NOT NULL,
    spent BIGINT NOT NULL,
    at BIGINT NOT NULL,
    run TEXT COLLATE "C",
    UNIQUE (period, account, budget)
);
CREATE INDEX budget_warnings_by_run ON budget_warnings (run);
CREATE TABLE budget_notices (
    warning TEXT COLLATE "C" NOT NULL,
    destination TEXT COLLATE "C" NOT NULL,
    attempts BIGINT NOT NULL,
    due_at BIGINT NOT NULL,
    PRIMARY KEY (warning, destination)
);

CREATE TABLE audit_terms (
    term BYTEA NOT NULL,
    block BIGINT NOT NULL,
    last_seq BIGINT NOT NULL,
    members BYTEA NOT NULL,
    PRIMARY KEY (term, block)
);
CREATE INDEX audit_terms_by_age ON audit_terms (last_seq);
CREATE TABLE audit_times (
    block BIGINT PRIMARY KEY,
    last_seq BIGINT NOT NULL,
    earliest BIGINT NOT NULL,
    latest BIGINT NOT NULL,
    spans BYTEA NOT NULL
);

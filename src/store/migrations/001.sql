-- Times are milliseconds since 1970 and amounts are nano-dollars.

-- What must be stored yet stay secret, sealed under the store key.
CREATE TABLE secrets (
    name TEXT PRIMARY KEY,
    sealed BLOB NOT NULL
);

-- The newest of each chain of OAuth refresh tokens. A process that is using it holds it until `busy_until`.
CREATE TABLE refresh_tokens (
    id TEXT PRIMARY KEY,
    sealed BLOB NOT NULL,
    busy_until BIGINT NOT NULL
);

-- With PostgreSQL: each process's latest commit, which also shows that it is alive.
CREATE TABLE processes (
    id TEXT PRIMARY KEY,
    commits BIGINT NOT NULL,
    seen_at BIGINT NOT NULL,
    has_left BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    parent TEXT,
    root TEXT NOT NULL,
    profile TEXT NOT NULL,
    owner TEXT NOT NULL,
    command TEXT,
    -- 1 if the policy's verdicts are recorded and not enforced.
    observed BIGINT NOT NULL DEFAULT 0,
    token_hash BLOB NOT NULL UNIQUE,
    sealed_keys BLOB NOT NULL,
    -- The `tollgate run` process that the run lives and dies with.
    process TEXT,
    created_at BIGINT NOT NULL,
    deadline BIGINT NOT NULL,
    ended_at BIGINT,
    end_reason TEXT,
    -- Before any top-up. Null for a child that has no budget of its own: `budget` then follows its parent's.
    first_budget BIGINT,
    -- Whether somebody chose its budget or an ancestor's. Only then does that cap calls on a subscription.
    budget_is_set BIGINT NOT NULL,
    -- The amounts and counts of a run include those of its descendants.
    budget BIGINT NOT NULL,
    spent BIGINT NOT NULL DEFAULT 0,
    reserved BIGINT NOT NULL DEFAULT 0,
    overrun BIGINT NOT NULL DEFAULT 0,
    max_requests BIGINT,
    requests BIGINT NOT NULL DEFAULT 0,
    requests_per_minute BIGINT,
    rate_clock BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX runs_by_root ON runs (root);
CREATE INDEX runs_by_owner ON runs (owner, ended_at);
CREATE INDEX runs_by_age ON runs (created_at);
CREATE INDEX runs_active ON runs (deadline) WHERE ended_at IS NULL;
CREATE INDEX runs_by_process ON runs (process) WHERE ended_at IS NULL AND process IS NOT NULL;

-- The latest run of each `serve --sidecar`.
CREATE TABLE sidecars (
    name TEXT PRIMARY KEY,
    run TEXT NOT NULL
);

CREATE TABLE marks (
    root TEXT NOT NULL,
    mark TEXT NOT NULL,
    cause TEXT NOT NULL,
    PRIMARY KEY (root, mark)
);

CREATE TABLE tallies (
    run TEXT NOT NULL,
    name TEXT NOT NULL,
    count BIGINT NOT NULL,
    PRIMARY KEY (run, name)
);

-- Only open reservations. Settling one removes it and appends to the audit log.
CREATE TABLE reservations (
    id TEXT PRIMARY KEY,
    run TEXT NOT NULL,
    amount BIGINT NOT NULL,
    -- Either a process is making the call, or the provider is working on this background job.
    process TEXT,
    job TEXT,
    -- The audit record to write should nobody be left to settle it.
    record TEXT NOT NULL
);

-- What was settled for an account ("owner NAME" or "profile NAME") in a day or month (2030-01-31 or 2030-01).
CREATE TABLE period_spend (
    account TEXT NOT NULL,
    period TEXT NOT NULL,
    spent BIGINT NOT NULL,
    PRIMARY KEY (account, period)
);

-- Calls that wait for money, in order of arrival.
CREATE TABLE spend_queue (
    id TEXT PRIMARY KEY,
    -- Whose budget it waits for: the caller's or an ancestor's.
    run TEXT NOT NULL,
    place BIGINT NOT NULL,
    process TEXT NOT NULL
);
CREATE INDEX spend_queue_order ON spend_queue (run, place);

CREATE TABLE approvals (
    id TEXT PRIMARY KEY,
    run TEXT NOT NULL,
    root TEXT NOT NULL,
    fingerprint BLOB NOT NULL,
    state TEXT NOT NULL,
    question TEXT NOT NULL,
    size BIGINT NOT NULL,
    copies BIGINT NOT NULL,
    -- Whether the outcome has reached the agent: the call was released, or it was told no.
    delivered BIGINT NOT NULL DEFAULT 0,
    created_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    -- Who has said yes so far, under a rule that restricts who approves.
    votes TEXT NOT NULL DEFAULT '[]',
    decision TEXT,
    -- Last, or SQLite would read through it to reach the other columns.
    sealed_request BLOB
);
CREATE INDEX approvals_by_call ON approvals (run, fingerprint);
CREATE INDEX approvals_by_state ON approvals (state, root);
CREATE INDEX approvals_with_request ON approvals (expires_at) WHERE sealed_request IS NOT NULL;

-- What Slack or a webhook is still to be told about an approval.
CREATE TABLE notices (
    approval TEXT NOT NULL,
    destination TEXT NOT NULL,
    -- Null until it has been told that the approval was asked. After that the row stands for the outcome.
    receipt TEXT,
    attempts BIGINT NOT NULL DEFAULT 0,
    due_at BIGINT NOT NULL,
    PRIMARY KEY (approval, destination)
);

-- "Allow this rule on this host or tool for the rest of the run."
CREATE TABLE grants (
    run TEXT NOT NULL,
    rule TEXT NOT NULL,
    subject TEXT NOT NULL,
    approval TEXT NOT NULL,
    PRIMARY KEY (run, rule, subject)
);

CREATE TABLE tokens (
    id TEXT PRIMARY KEY,
    hash BLOB NOT NULL UNIQUE,
    name TEXT NOT NULL,
    role TEXT NOT NULL,
    profiles TEXT NOT NULL,
    max_budget BIGINT,
    created_by TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    is_revoked BIGINT NOT NULL
);

-- The console's sign-in codes and browser sessions.
CREATE TABLE passes (
    hash BLOB PRIMARY KEY,
    holder TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);

-- Where each process serves its console.
CREATE TABLE consoles (
    process TEXT PRIMARY KEY,
    url TEXT NOT NULL,
    realm TEXT NOT NULL,
    started_at BIGINT NOT NULL
);

-- One more call that a used approval covers: the MCP call that a model asked for, or a continued one.
CREATE TABLE follow_ups (
    run TEXT NOT NULL,
    key BLOB NOT NULL,
    approval TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (run, key, approval)
);

-- Keyed by a hash of both, since a path can be longer than PostgreSQL can index.
CREATE TABLE mcp_endpoints (
    hash BLOB PRIMARY KEY,
    host TEXT NOT NULL,
    path TEXT NOT NULL
);

-- Where a legacy MCP stream told a family of runs to POST, for the processes that do not hold the stream.
CREATE TABLE mcp_streams (
    root TEXT NOT NULL,
    endpoint BLOB NOT NULL,
    server TEXT NOT NULL,
    PRIMARY KEY (root, endpoint)
);

CREATE TABLE pinned_servers (
    server TEXT PRIMARY KEY,
    first_sight_until BIGINT NOT NULL
);

-- A tool is withheld while something other than the trusted definition is on offer.
CREATE TABLE pins (
    server TEXT NOT NULL,
    name TEXT NOT NULL,
    trusted TEXT,
    offered TEXT,
    size BIGINT NOT NULL,
    PRIMARY KEY (server, name)
);
CREATE INDEX pins_by_size ON pins (size);

-- The names of things that changed, for other processes to notice. Old ones are dropped.
CREATE TABLE signals (
    seq BIGINT PRIMARY KEY,
    topic TEXT NOT NULL
);

CREATE TABLE audit_log (
    seq INTEGER PRIMARY KEY,
    run TEXT,
    record TEXT NOT NULL,
    hash BLOB NOT NULL
);
CREATE INDEX audit_by_run ON audit_log (run, seq);

CREATE TABLE audit_checkpoints (
    seq BIGINT PRIMARY KEY,
    hash BLOB NOT NULL,
    signature BLOB NOT NULL
);

-- Once old records have been removed, one row: the signed hash of the last of them.
CREATE TABLE audit_start (
    seq BIGINT NOT NULL,
    hash BLOB NOT NULL,
    signature BLOB NOT NULL
);

-- The last record that a collector has been sent, and the time before which it is sent no more.
CREATE TABLE audit_exports (
    destination TEXT PRIMARY KEY,
    seq BIGINT NOT NULL,
    due_at BIGINT NOT NULL
);

-- One row: the signed end of the chain.
CREATE TABLE audit_head (
    seq BIGINT NOT NULL,
    hash BLOB NOT NULL,
    signature BLOB NOT NULL
);

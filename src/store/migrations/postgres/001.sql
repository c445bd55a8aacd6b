-- The tables of ../001.sql, which explains them. The collation makes text sort as it does in SQLite.

CREATE TABLE secrets (
    name TEXT COLLATE "C" PRIMARY KEY,
    sealed BYTEA NOT NULL
);

CREATE TABLE refresh_tokens (
    id TEXT COLLATE "C" PRIMARY KEY,
    sealed BYTEA NOT NULL,
    busy_until BIGINT NOT NULL
);

CREATE TABLE processes (
    id TEXT COLLATE "C" PRIMARY KEY,
    commits BIGINT NOT NULL,
    seen_at BIGINT NOT NULL,
    has_left BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE runs (
    id TEXT COLLATE "C" PRIMARY KEY,
    parent TEXT COLLATE "C",
    root TEXT COLLATE "C" NOT NULL,
    profile TEXT COLLATE "C" NOT NULL,
    owner TEXT COLLATE "C" NOT NULL,
    command TEXT COLLATE "C",
    observed BIGINT NOT NULL DEFAULT 0,
    token_hash BYTEA NOT NULL UNIQUE,
    sealed_keys BYTEA NOT NULL,
    process TEXT COLLATE "C",
    created_at BIGINT NOT NULL,
    deadline BIGINT NOT NULL,
    ended_at BIGINT,
    end_reason TEXT COLLATE "C",
    first_budget BIGINT,
    budget_is_set BIGINT NOT NULL,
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

CREATE TABLE sidecars (
    name TEXT COLLATE "C" PRIMARY KEY,
    run TEXT COLLATE "C" NOT NULL
);

CREATE TABLE marks (
    root TEXT COLLATE "C" NOT NULL,
    mark TEXT COLLATE "C" NOT NULL,
    cause TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (root, mark)
);

CREATE TABLE tallies (
    run TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    count BIGINT NOT NULL,
    PRIMARY KEY (run, name)
);

CREATE TABLE reservations (
    id TEXT COLLATE "C" PRIMARY KEY,
    run TEXT COLLATE "C" NOT NULL,
    amount BIGINT NOT NULL,
    process TEXT COLLATE "C",
    job TEXT COLLATE "C",
    record TEXT COLLATE "C" NOT NULL
);

CREATE TABLE period_spend (
    account TEXT COLLATE "C" NOT NULL,
    period TEXT COLLATE "C" NOT NULL,
    spent BIGINT NOT NULL,
    PRIMARY KEY (account, period)
);

CREATE TABLE spend_queue (
    id TEXT COLLATE "C" PRIMARY KEY,
    run TEXT COLLATE "C" NOT NULL,
    place BIGINT NOT NULL,
    process TEXT COLLATE "C" NOT NULL
);
CREATE INDEX spend_queue_order ON spend_queue (run, place);

CREATE TABLE approvals (
    id TEXT COLLATE "C" PRIMARY KEY,
    run TEXT COLLATE "C" NOT NULL,
    root TEXT COLLATE "C" NOT NULL,
    fingerprint BYTEA NOT NULL,
    state TEXT COLLATE "C" NOT NULL,
    question TEXT COLLATE "C" NOT NULL,
    size BIGINT NOT NULL,
    copies BIGINT NOT NULL,
    delivered BIGINT NOT NULL DEFAULT 0,
    created_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    votes TEXT COLLATE "C" NOT NULL DEFAULT '[]',
    decision TEXT COLLATE "C",
    sealed_request BYTEA
);
CREATE INDEX approvals_by_call ON approvals (run, fingerprint);
CREATE INDEX approvals_by_state ON approvals (state, root);
CREATE INDEX approvals_with_request ON approvals (expires_at) WHERE sealed_request IS NOT NULL;

CREATE TABLE notices (
    approval TEXT COLLATE "C" NOT NULL,
    destination TEXT COLLATE "C" NOT NULL,
    receipt TEXT COLLATE "C",
    attempts BIGINT NOT NULL DEFAULT 0,
    due_at BIGINT NOT NULL,
    PRIMARY KEY (approval, destination)
);

CREATE TABLE grants (
    run TEXT COLLATE "C" NOT NULL,
    rule TEXT COLLATE "C" NOT NULL,
    subject TEXT COLLATE "C" NOT NULL,
    approval TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (run, rule, subject)
);

CREATE TABLE tokens (
    id TEXT COLLATE "C" PRIMARY KEY,
    hash BYTEA NOT NULL UNIQUE,
    name TEXT COLLATE "C" NOT NULL,
    role TEXT COLLATE "C" NOT NULL,
    profiles TEXT COLLATE "C" NOT NULL,
    max_budget BIGINT,
    created_by TEXT COLLATE "C" NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    is_revoked BIGINT NOT NULL
);

CREATE TABLE passes (
    hash BYTEA PRIMARY KEY,
    holder TEXT COLLATE "C" NOT NULL,
    expires_at BIGINT NOT NULL
);

CREATE TABLE consoles (
    process TEXT COLLATE "C" PRIMARY KEY,
    url TEXT COLLATE "C" NOT NULL,
    realm TEXT COLLATE "C" NOT NULL,
    started_at BIGINT NOT NULL
);

CREATE TABLE follow_ups (
    run TEXT COLLATE "C" NOT NULL,
    key BYTEA NOT NULL,
    approval TEXT COLLATE "C" NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (run, key, approval)
);

CREATE TABLE mcp_endpoints (
    hash BYTEA PRIMARY KEY,
    host TEXT COLLATE "C" NOT NULL,
    path TEXT COLLATE "C" NOT NULL
);

CREATE TABLE mcp_streams (
    root TEXT COLLATE "C" NOT NULL,
    endpoint BYTEA NOT NULL,
    server TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (root, endpoint)
);

CREATE TABLE pinned_servers (
    server TEXT COLLATE "C" PRIMARY KEY,
    first_sight_until BIGINT NOT NULL
);

CREATE TABLE pins (
    server TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    trusted TEXT COLLATE "C",
    offered TEXT COLLATE "C",
    size BIGINT NOT NULL,
    PRIMARY KEY (server, name)
);
CREATE INDEX pins_by_size ON pins (size);

CREATE TABLE signals (
    seq BIGINT PRIMARY KEY,
    topic TEXT COLLATE "C" NOT NULL
);

CREATE TABLE audit_log (
    seq BIGINT PRIMARY KEY,
    run TEXT COLLATE "C",
    record TEXT COLLATE "C" NOT NULL,
    hash BYTEA NOT NULL
);
CREATE INDEX audit_by_run ON audit_log (run, seq);

CREATE TABLE audit_checkpoints (
    seq BIGINT PRIMARY KEY,
    hash BYTEA NOT NULL,
    signature BYTEA NOT NULL
);

CREATE TABLE audit_start (
    seq BIGINT NOT NULL,
    hash BYTEA NOT NULL,
    signature BYTEA NOT NULL
);

CREATE TABLE audit_exports (
    destination TEXT COLLATE "C" PRIMARY KEY,
    seq BIGINT NOT NULL,
    due_at BIGINT NOT NULL
);

CREATE TABLE audit_head (
    seq BIGINT NOT NULL,
    hash BYTEA NOT NULL,
    signature BYTEA NOT NULL
);

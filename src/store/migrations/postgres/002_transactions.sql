
-- What lets transactions run side by side.

-- The first release writes this column in every commit. Without it, a replica of that release refuses all requests.
-- It takes none of the locks below, so it must not go on.
ALTER TABLE processes DROP COLUMN commits;

-- One row for each call of a committed transaction. A row with no answer bars a transaction that was given up.
CREATE TABLE receipts (process TEXT COLLATE "C" NOT NULL, number BIGINT NOT NULL, answer TEXT, PRIMARY KEY (process, number));

-- Committed records that are not in the audit log yet, sealed.
CREATE TABLE audit_staged (id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, sealed BYTEA NOT NULL);

-- The process that does each recurring duty.
CREATE TABLE duties (name TEXT COLLATE "C" PRIMARY KEY, process TEXT COLLATE "C" NOT NULL);

DROP TABLE signals;
CREATE TABLE signals (
    xid BIGINT NOT NULL DEFAULT txid_current(),
    topic TEXT COLLATE "C" NOT NULL,
    at TIMESTAMPTZ NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX signals_by_transaction ON signals (xid);

CREATE FUNCTION tollgate_millis(at TIMESTAMPTZ) RETURNS BIGINT LANGUAGE sql STABLE AS $$
    SELECT CAST(EXTRACT(EPOCH FROM at) * 1000 AS BIGINT)
$$;

-- Advisory locks are shared by the whole database, and each schema is a deployment of its own.
CREATE FUNCTION tollgate_lock(name TEXT) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended(current_schema() || ' ' || name, 0));
END $$;

-- Every write starts with this, given the newest schema that its process knows and the key that it seals with.
CREATE FUNCTION tollgate_check_writer(known BIGINT, sealing_key TEXT) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT 1 FROM schema_versions WHERE version > known
               AND NOT EXISTS (SELECT 1 FROM schema_additive WHERE version = schema_versions.version)) THEN
        RAISE 'a newer Tollgate has migrated this store' USING ERRCODE = 'TG001';
    END IF;
    IF EXISTS (SELECT 1 FROM retired_keys WHERE fingerprint = sealing_key) THEN
        RAISE 'its key was rotated' USING ERRCODE = 'TG002';
    END IF;
END $$;

-- Leases go by the database's clock, since those of the processes may differ.
CREATE FUNCTION tollgate_renew_lease(holder TEXT, oldest_needed BIGINT) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO processes (id, seen_at) VALUES (holder, tollgate_millis(clock_timestamp()))
        ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at;
    DELETE FROM receipts WHERE process = holder AND number < oldest_needed AND answer IS NOT NULL;
    DELETE FROM signals WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM signals WHERE at < clock_timestamp() - INTERVAL '60 seconds' FOR UPDATE SKIP LOCKED));
    RETURN 'null';
END $$;

-- Late, since a process that was cut off needs its receipts when it is back.
CREATE FUNCTION tollgate_forget_processes() RETURNS void LANGUAGE sql AS $$
    WITH forgotten AS (
        DELETE FROM processes WHERE seen_at < tollgate_millis(now() - INTERVAL '30 days') RETURNING id)
    DELETE FROM receipts WHERE process IN (SELECT id FROM forgotten)
$$;


-- The ledger's steps, each as one call, so that no lock is held across a round trip. The files of src/store/ledger have
-- the same steps for SQLite, and explain them. A lineage is a run and then its ancestors.
--
-- Locks are taken in one order: the root run, its owner's account, its profile's account.
--
-- These tables are nearly empty but have many dead rows, so the planner is told not to scan them.

-- So that what an account has reserved can be summed from an index.
ALTER TABLE reservations ADD COLUMN owner_account TEXT COLLATE "C", ADD COLUMN profile_account TEXT COLLATE "C";
UPDATE reservations SET owner_account = 'owner ' || top.owner, profile_account = 'profile ' || top.profile
    FROM runs JOIN runs AS top ON top.id = runs.root WHERE runs.id = reservations.run;
CREATE INDEX reservations_by_owner ON reservations (owner_account) INCLUDE (amount);
CREATE INDEX reservations_by_profile ON reservations (profile_account) INCLUDE (amount);

DELETE FROM spend_queue;
CREATE SEQUENCE spend_queue_places;

-- Returns the names of its two accounts.
CREATE FUNCTION tollgate_lock_root(lineage TEXT[]) RETURNS TEXT[] LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    accounts TEXT[];
BEGIN
    SELECT ARRAY['owner ' || owner, 'profile ' || profile] INTO accounts
        FROM runs WHERE id = lineage[cardinality(lineage)] FOR NO KEY UPDATE;
    RETURN accounts;
END $$;

CREATE FUNCTION tollgate_lock_accounts(accounts TEXT[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tollgate_lock(accounts[1]);
    PERFORM tollgate_lock(accounts[2]);
END $$;

-- A sum that stops at the largest amount.
CREATE FUNCTION tollgate_add(one BIGINT, other BIGINT) RETURNS BIGINT LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN one < 9223372036854775807 - other THEN one + other ELSE 9223372036854775807 END
$$;

CREATE FUNCTION tollgate_count_request(lineage TEXT[], now_micros BIGINT) RETURNS json
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    minute CONSTANT BIGINT := 60000000;
    member TEXT;
    one RECORD;
    full_at BIGINT;
    clocks BIGINT[] := '{}';
BEGIN
    PERFORM tollgate_lock_root(lineage);
    FOREACH member IN ARRAY lineage LOOP
        SELECT requests, max_requests, requests_per_minute AS rate, rate_clock INTO one FROM runs WHERE id = member;
        IF one.requests >= one.max_requests THEN
            RETURN json_build_object('requests', json_build_object('run', member, 'most', one.max_requests));
        END IF;
        IF one.rate_clock > now_micros + minute THEN
            UPDATE runs SET rate_clock = now_micros + minute WHERE id = member;
        END IF;
        full_at := LEAST(GREATEST(one.rate_clock, now_micros), now_micros + minute)
            + CASE WHEN one.rate IS NULL THEN 0 ELSE minute / GREATEST(one.rate, 1) END;
        IF one.rate IS NOT NULL AND full_at > now_micros + minute THEN
            RETURN json_build_object('rate', json_build_object(
                'run', member, 'per_minute', one.rate, 'wait_micros', full_at - now_micros - minute));
        END IF;
        clocks := clocks || full_at;
    END LOOP;
    UPDATE runs SET requests = requests + 1, rate_clock = clocks[array_position(lineage, id)] WHERE id = ANY (lineage);
    RETURN 'null';
END $$;

CREATE FUNCTION tollgate_share(
    need_least BIGINT, need_comfortable BIGINT, need_full BIGINT, count_saves BIGINT,
    free BIGINT, unspent BIGINT, budget BIGINT, phase TEXT, OUT outcome TEXT, OUT amount BIGINT
) LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    others_in_flight BOOLEAN := free < unspent;
    spare BIGINT := GREATEST(free - need_least, 0);
BEGIN
    IF need_full <= free AND (need_full = need_comfortable OR need_full <= free / 4 OR NOT others_in_flight) THEN
        amount := need_full;
    ELSIF need_comfortable <= free THEN
        amount := need_least + spare / (CASE WHEN others_in_flight THEN 8 ELSE 4 END);
        amount := GREATEST(LEAST(amount, need_full), need_comfortable);
        IF count_saves > amount / 4 THEN
            outcome := 'count';
            amount := NULL;
        END IF;
    ELSIF count_saves IS NOT NULL THEN
        outcome := 'count';
    ELSIF need_least > unspent THEN
        outcome := 'refuse';
    ELSIF NOT others_in_flight THEN
        amount := free;
    ELSIF phase <> 'early' AND need_least <= free AND unspent < budget / 2 THEN
        amount := need_least + spare / 2;
    ELSIF phase = 'timed_out' THEN
        outcome := 'refuse';
    ELSE
        outcome := 'wait';
    END IF;
    outcome := COALESCE(outcome, 'grant');
END $$;

-- Signals the first call in each of these queues.
CREATE FUNCTION tollgate_wake(queues TEXT[]) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    INSERT INTO signals (topic) SELECT head.id FROM unnest(queues) AS queue,
        LATERAL (SELECT id FROM spend_queue WHERE run = queue ORDER BY place LIMIT 1) AS head;
END $$;

CREATE FUNCTION tollgate_leave_queue(call_id TEXT, lineage TEXT[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    accounts TEXT[] := tollgate_lock_root(lineage);
    queue TEXT;
BEGIN
    SELECT run INTO queue FROM spend_queue WHERE id = call_id;
    IF queue = ANY (accounts) THEN
        PERFORM tollgate_lock_accounts(accounts);
    END IF;
    IF queue IS NOT NULL THEN
        DELETE FROM spend_queue WHERE id = call_id;
        PERFORM tollgate_wake(ARRAY[queue]);
    END IF;
END $$;

-- `caps` are the owner's daily and monthly budget and then the profile's, null where there is none. `periods` are this
-- day and this month.
CREATE FUNCTION tollgate_claim(
    call_id TEXT, holder TEXT, lineage TEXT[], now_millis BIGINT, caps BIGINT[], periods TEXT[],
    need_least BIGINT, need_comfortable BIGINT, need_full BIGINT, count_saves BIGINT, phase TEXT, kept_record TEXT
) RETURNS json LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    accounts TEXT[] := tollgate_lock_root(lineage);
    queues TEXT[] := lineage;
    budgets json[] := '{}';
    one RECORD;
    least_free BIGINT;
    least_free_in TEXT;
    least_unspent BIGINT;
    its_budget BIGINT;
    own RECORD;
    given RECORD;
    waits_for TEXT;
BEGIN
    IF NOT EXISTS (SELECT 1 FROM runs WHERE id = lineage[1] AND ended_at IS NULL AND deadline > now_millis) THEN
        RETURN '"ended"';
    END IF;
    IF COALESCE(caps[1], caps[2], caps[3], caps[4]) IS NOT NULL THEN
        PERFORM tollgate_lock_accounts(accounts);
    END IF;
    FOR one IN
        SELECT n, name, budget, first_budget, GREATEST(budget - spent, 0) AS unspent,
               GREATEST(GREATEST(budget - spent, 0) - reserved, 0) AS free
        FROM (
            SELECT array_position(lineage, id) AS n, id AS name, budget, first_budget, spent, reserved
            FROM runs WHERE id = ANY (lineage) AND first_budget IS NOT NULL
            UNION ALL
            SELECT cardinality(lineage) + i, accounts[(i + 1) / 2], caps[i], caps[i],
                COALESCE((SELECT spent FROM period_spend
                          WHERE account = accounts[(i + 1) / 2] AND period = periods[2 - i % 2]), 0),
                CAST(LEAST(COALESCE(CASE WHEN i <= 2
                    THEN (SELECT SUM(amount) FROM reservations WHERE owner_account = accounts[1])
                    ELSE (SELECT SUM(amount) FROM reservations WHERE profile_account = accounts[2])
                END, 0), 9223372036854775807) AS BIGINT)
            FROM generate_series(1, 4) AS i WHERE caps[i] IS NOT NULL
        ) AS each_budget ORDER BY n
    LOOP
        budgets := budgets || json_build_object('name', one.name, 'amounts',
            json_build_array(one.budget, one.first_budget, one.free, one.unspent));
        IF one.n > cardinality(lineage) THEN
            queues := queues || one.name;
        END IF;
        IF least_free IS NULL OR one.free <= least_free THEN
            least_free := one.free;
            least_free_in := one.name;
        END IF;
        IF least_unspent IS NULL OR one.unspent < least_unspent THEN
            least_unspent := one.unspent;
            its_budget := one.budget;
        END IF;
    END LOOP;

    SELECT * INTO given FROM tollgate_share(
        need_least, need_comfortable, need_full, count_saves, least_free, least_unspent, its_budget, phase);
    SELECT run, place INTO own FROM spend_queue WHERE id = call_id;
    IF given.outcome = 'wait' THEN
        waits_for := least_free_in;
    ELSIF given.outcome = 'grant' AND phase <> 'timed_out' THEN
        SELECT queue INTO waits_for FROM unnest(queues) WITH ORDINALITY AS each_queue (queue, n),
            LATERAL (SELECT 1 FROM spend_queue WHERE run = queue AND place < COALESCE(own.place, 9223372036854775807)
                     LIMIT 1) AS earlier
            ORDER BY n LIMIT 1;
    END IF;

    IF waits_for IS NOT NULL THEN
        IF own.run IS NULL THEN
            INSERT INTO spend_queue VALUES (call_id, waits_for, nextval('spend_queue_places'), holder);
        ELSIF own.run <> waits_for THEN
            UPDATE spend_queue SET run = waits_for WHERE id = call_id;
            PERFORM tollgate_wake(ARRAY[own.run]);
        END IF;
        RETURN '"wait"';
    END IF;
    IF own.run IS NOT NULL THEN
        PERFORM tollgate_leave_queue(call_id, lineage);
    END IF;
    IF given.outcome = 'count' THEN
        RETURN '"count"';
    ELSIF given.outcome = 'refuse' THEN
        RETURN json_build_object('refuse', budgets);
    END IF;
    INSERT INTO reservations (id, run, amount, process, record, owner_account, profile_account)
        VALUES (call_id, lineage[1], given.amount, holder, kept_record, accounts[1], accounts[2]);
    UPDATE runs SET reserved = reserved + given.amount WHERE id = ANY (lineage);
    RETURN json_build_object('grant', given.amount);
END $$;

-- The accounts come last, since all their runs wait for them until the commit.
CREATE FUNCTION tollgate_book(lineage TEXT[], released BIGINT, cost BIGINT, periods TEXT[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    accounts TEXT[] := tollgate_lock_root(lineage);
BEGIN
    UPDATE runs SET reserved = reserved - released, spent = tollgate_add(spent, cost),
        overrun = tollgate_add(overrun, GREATEST(cost - released, 0)) WHERE id = ANY (lineage);
    PERFORM tollgate_lock_accounts(accounts);
    IF cost > 0 AND accounts IS NOT NULL THEN
        INSERT INTO period_spend SELECT name, span, cost FROM unnest(accounts) AS name, unnest(periods) AS span
            ON CONFLICT (account, period) DO UPDATE SET spent = tollgate_add(period_spend.spent, cost);
    END IF;
    PERFORM tollgate_wake(lineage || accounts);
END $$;

-- Returns false, and stages no record, if the reservation is not open.
CREATE FUNCTION tollgate_settle(call_id TEXT, lineage TEXT[], cost BIGINT, periods TEXT[], sealed_record BYTEA)
RETURNS json LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    released BIGINT;
BEGIN
    PERFORM tollgate_lock_root(lineage);
    DELETE FROM reservations WHERE id = call_id RETURNING amount INTO released;
    IF released IS NULL THEN
        PERFORM tollgate_leave_queue(call_id, lineage);
        RETURN 'false';
    END IF;
    IF sealed_record IS NOT NULL THEN
        INSERT INTO audit_staged (sealed) VALUES (sealed_record);
    END IF;
    PERFORM tollgate_book(lineage, released, cost, periods);
    RETURN 'true';
END $$;

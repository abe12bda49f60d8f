CREATE SCHEMA IF NOT EXISTS mtc_triggers;

CREATE TABLE IF NOT EXISTS mtc_triggers.products (id bigint PRIMARY KEY, name text NOT NULL);

-- One notification for each statement: the ids that it changed, as in '7,8', or else 'all'.
CREATE OR REPLACE FUNCTION mtc_triggers.notify_changed() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    -- A payload of 8000 bytes would fail the statement. An id and its comma take up to 21.
    most CONSTANT integer := 300;
    ids bigint[] := '{}';
BEGIN
    IF TG_OP IN ('UPDATE', 'DELETE') THEN
        ids := ARRAY(SELECT id FROM old_rows LIMIT most + 1);
    END IF;
    -- A new id counts too, since "no such row" is cached.
    IF TG_OP IN ('UPDATE', 'INSERT') THEN
        ids := ARRAY(SELECT unnest(ids) UNION (SELECT id FROM new_rows LIMIT most + 1));
    END IF;

    IF TG_OP = 'TRUNCATE' OR cardinality(ids) > most THEN
        PERFORM pg_notify('products_changed', 'all');
    ELSIF cardinality(ids) > 0 THEN
        PERFORM pg_notify('products_changed', array_to_string(ids, ','));
    END IF;
    RETURN NULL;
END
$$;

-- A trigger with transition tables can have only one event.
CREATE OR REPLACE TRIGGER notify_insert AFTER INSERT ON mtc_triggers.products
    REFERENCING NEW TABLE AS new_rows
    FOR EACH STATEMENT EXECUTE FUNCTION mtc_triggers.notify_changed();

CREATE OR REPLACE TRIGGER notify_update AFTER UPDATE ON mtc_triggers.products
    REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
    FOR EACH STATEMENT EXECUTE FUNCTION mtc_triggers.notify_changed();

CREATE OR REPLACE TRIGGER notify_delete AFTER DELETE ON mtc_triggers.products
    REFERENCING OLD TABLE AS old_rows
    FOR EACH STATEMENT EXECUTE FUNCTION mtc_triggers.notify_changed();

CREATE OR REPLACE TRIGGER notify_truncate AFTER TRUNCATE ON mtc_triggers.products
    FOR EACH STATEMENT EXECUTE FUNCTION mtc_triggers.notify_changed();

-- Bulk loaders often set session_replication_role, which turns ordinary triggers off.
ALTER TABLE mtc_triggers.products
    ENABLE ALWAYS TRIGGER notify_insert,
    ENABLE ALWAYS TRIGGER notify_update,
    ENABLE ALWAYS TRIGGER notify_delete,
    ENABLE ALWAYS TRIGGER notify_truncate;

-- One row for each rule and each table that it covers: the one that it names, and that one's partitions or
-- children. A rule whose table is missing has one row of NULLs. It takes no lock on any of those tables.
WITH RECURSIVE rules (number, root, columns) AS (VALUES {rules}),
tree (number, oid, depth) AS (
    SELECT number, root, 0 FROM rules
    UNION
    SELECT number, inhrelid, depth + 1 FROM tree JOIN pg_inherits ON inhparent = oid
)
SELECT
    number,
    -- The log may name a partition by any table above it.
    array_to_string(family.oids, ' '),
    quote_ident(nspname) || '.' || quote_ident(relname),
    relkind IN ('r', 'p'),
    relpersistence = 'p',
    -- Whether the log has the old values of the rule's columns.
    relkind = 'p' OR relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index
        WHERE indrelid = c.oid AND indimmediate AND indisvalid
            AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
            AND columns <@ ARRAY(
                SELECT attname::text FROM pg_attribute
                WHERE attrelid = c.oid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
            )
    ),
    p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate,
    p.puballtables OR cardinality(listings.oids) > 0,
    -- Row filters and column lists came with version 15.
    (
        SELECT min(prrelid::regclass::text) FROM pg_publication_rel AS r
        WHERE prpubid = p.oid AND prrelid = ANY (family.oids)
            AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL
    ),
    -- For each of the rule's columns, its type and how that is printed. A domain prints as its base type.
    (
        SELECT string_agg(
            CASE WHEN attname IS NULL THEN 'missing' WHEN attgenerated <> '' THEN 'generated'
                ELSE atttypid || ':' || typoutput END,
            ' ' ORDER BY place
        )
        FROM unnest(columns) WITH ORDINALITY AS wanted (name, place)
        LEFT JOIN (pg_attribute JOIN pg_type ON pg_type.oid = atttypid)
            ON attrelid = c.oid AND attname = name AND NOT attisdropped
    ),
    -- Changes whenever DDL may have changed the table's rows, or kept some out of the log for a while.
    concat_ws(' ', relfilenode, c.xmin, p.xmin, listings.oids, (
        SELECT md5(string_agg(attname || ' ' || atttypid || ' ' || atttypmod, ' ' ORDER BY attnum))
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
    ))
FROM tree
JOIN rules USING (number)
LEFT JOIN (pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace) ON c.oid = tree.oid
LEFT JOIN pg_publication AS p ON pubname = {publication}
CROSS JOIN LATERAL (
    SELECT ARRAY(SELECT c.oid UNION SELECT relid::oid FROM pg_partition_ancestors(c.oid) ORDER BY 1) AS oids
) AS family
-- Where the publication lists the table, by its name or by its schema.
CROSS JOIN LATERAL (
    SELECT {schemas}
        || ARRAY(SELECT oid FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = ANY (family.oids) ORDER BY 1)
        AS oids
) AS listings
ORDER BY number, depth, c.oid

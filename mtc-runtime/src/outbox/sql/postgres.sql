CREATE TABLE IF NOT EXISTS mtc_outbox (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    application TEXT NOT NULL,
    subject BYTEA NOT NULL,
    version_floor BIGINT
);
CREATE INDEX IF NOT EXISTS mtc_outbox_subject ON mtc_outbox (subject);

CREATE TABLE IF NOT EXISTS mtc_outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    application TEXT NOT NULL,
    subject BLOB NOT NULL,
    version_floor INTEGER
);
CREATE INDEX IF NOT EXISTS mtc_outbox_subject ON mtc_outbox (subject);

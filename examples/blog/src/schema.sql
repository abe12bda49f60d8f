CREATE TABLE IF NOT EXISTS users (
    id {id},
    email TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    articles BIGINT NOT NULL DEFAULT 0,
    version BIGINT NOT NULL DEFAULT 1
);
CREATE TABLE IF NOT EXISTS tokens (
    token TEXT PRIMARY KEY,
    user_id BIGINT NOT NULL REFERENCES users,
    expires_at BIGINT NOT NULL
);
CREATE TABLE IF NOT EXISTS articles (
    id {id},
    slug TEXT NOT NULL UNIQUE,
    author BIGINT NOT NULL REFERENCES users,
    title TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS articles_by_author ON articles (author, id);
CREATE TABLE IF NOT EXISTS follows (
    reader BIGINT NOT NULL REFERENCES users,
    author BIGINT NOT NULL REFERENCES users,
    PRIMARY KEY (reader, author)
);

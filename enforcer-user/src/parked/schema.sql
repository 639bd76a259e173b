-- Format 1. `PRAGMA user_version` holds the number. Times are Unix milliseconds.

CREATE TABLE items (
    -- In order of arrival, and never used again.
    id            INTEGER PRIMARY KEY AUTOINCREMENT,
    agent         TEXT    NOT NULL,
    -- The SHA-256 of what a retry has in common with it.
    digest        BLOB    NOT NULL,
    task          TEXT,
    -- A JSON list of ids, the root first.
    lineage       TEXT    NOT NULL,
    -- A JSON object, of the latest refusal.
    reason        TEXT    NOT NULL,
    -- The limit in that.
    cause         TEXT    NOT NULL,
    size          INTEGER NOT NULL,
    parked_at     INTEGER NOT NULL,
    expires_at    INTEGER NOT NULL,
    -- NULL if time alone does not lift the refusal.
    ready_at      INTEGER,
    claimed_until INTEGER NOT NULL DEFAULT 0,
    claims        INTEGER NOT NULL DEFAULT 0,
    refusals      INTEGER NOT NULL DEFAULT 1,
    UNIQUE (agent, digest)
) STRICT;
CREATE INDEX items_by_expiry ON items (expires_at);
CREATE INDEX sizes ON items (agent, size);

-- Apart, so that a list reads no prompt.
CREATE TABLE requests (
    id      INTEGER PRIMARY KEY REFERENCES items ON DELETE CASCADE,
    -- A JSON object: method, url, headers and body.
    request TEXT NOT NULL
) STRICT;

-- Work that has just been acknowledged, which a late retry must not park again.
CREATE TABLE acknowledged (
    agent      TEXT    NOT NULL,
    digest     BLOB    NOT NULL,
    expires_at INTEGER NOT NULL,
    PRIMARY KEY (agent, digest)
) STRICT, WITHOUT ROWID;

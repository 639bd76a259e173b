-- Format 1. `PRAGMA user_version` holds the number.

-- Every agent, provider and tool that was ever seen. A `purse`, named TOOL/AGENT, is an agent's use of a tool.
-- So are users, and a provider's accounts and models, once they have limits.
CREATE TABLE accounts (
    kind   TEXT    NOT NULL,
    name   TEXT    NOT NULL,
    team   TEXT    NOT NULL DEFAULT '',
    -- 1 if paused, and 2 if isolated too.
    paused INTEGER NOT NULL DEFAULT 0,
    -- The kernel's counters as far as they are in `usage`, and the kernel record they came from.
    mark   TEXT,
    serial INTEGER,
    -- What was set aside then for metered calls under way.
    held   TEXT,
    PRIMARY KEY (kind, name)
) STRICT, WITHOUT ROWID;

CREATE TABLE usage (
    kind    TEXT    NOT NULL,
    name    TEXT    NOT NULL,
    -- The date in the policy's time zone.
    day     TEXT    NOT NULL,
    team    TEXT    NOT NULL,
    -- Unix milliseconds. Budgets go by this, so a change of time zone frees nothing.
    last_at INTEGER NOT NULL,
    connections_admitted     INTEGER NOT NULL,
    connections_refused      INTEGER NOT NULL,
    connections_would_refuse INTEGER NOT NULL,
    connections_cut          INTEGER NOT NULL,
    requests_admitted        INTEGER NOT NULL,
    requests_refused         INTEGER NOT NULL,
    requests_would_refuse    INTEGER NOT NULL,
    requests_held            INTEGER NOT NULL,
    bytes_sent               INTEGER NOT NULL,
    bytes_received           INTEGER NOT NULL,
    estimated_tokens_in          INTEGER NOT NULL,
    estimated_millitokens_cached INTEGER NOT NULL,
    estimated_tokens_out         INTEGER NOT NULL,
    estimated_nanodollars        INTEGER NOT NULL,
    -- As providers stated them, and at list price.
    tokens_in          INTEGER NOT NULL,
    tokens_cache_read  INTEGER NOT NULL,
    tokens_cache_write INTEGER NOT NULL,
    tokens_out         INTEGER NOT NULL,
    nanodollars        INTEGER NOT NULL,
    requests_estimated INTEGER NOT NULL,
    requests_overran   INTEGER NOT NULL,
    requests_lowered   INTEGER NOT NULL,
    PRIMARY KEY (kind, name, day, team)
) STRICT, WITHOUT ROWID;

-- What the daemon must know to carry on where the last one stopped. Values are JSON.
CREATE TABLE memory (
    key   TEXT NOT NULL PRIMARY KEY,
    value TEXT NOT NULL
) STRICT, WITHOUT ROWID;

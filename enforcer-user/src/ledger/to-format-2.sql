-- Takes a ledger of format 1 to format 2, which only adds tables.

-- What `report` reads. A row of depth 0 is an agent's day. Those of depth 1 break some of it down by
-- user, model and cause of refusal, and those of depth 2 break some of that down by task.
CREATE TABLE details (
    day   TEXT    NOT NULL,
    depth INTEGER NOT NULL,
    agent TEXT    NOT NULL,
    team  TEXT    NOT NULL,
    user  TEXT    NOT NULL,
    model TEXT    NOT NULL,
    cause TEXT    NOT NULL,
    task  TEXT    NOT NULL,
    requests              INTEGER NOT NULL,
    refusals              INTEGER NOT NULL,
    trips                 INTEGER NOT NULL,
    tokens                INTEGER NOT NULL,
    estimated_tokens      INTEGER NOT NULL,
    nanodollars           INTEGER NOT NULL,
    estimated_nanodollars INTEGER NOT NULL,
    -- The most within a minute.
    peak_requests         INTEGER NOT NULL,
    peak_tokens           INTEGER NOT NULL,
    -- Higher with each change, so that the store can say how far it has them.
    revision              INTEGER NOT NULL,
    PRIMARY KEY (day, depth, agent, team, user, model, cause, task)
) STRICT, WITHOUT ROWID;

CREATE INDEX details_by_revision ON details (revision);

INSERT INTO details
SELECT day, 0, name, team, '', '', '', '', requests_admitted, max(requests_refused, connections_refused), 0,
    tokens_in + tokens_out, estimated_tokens_in + estimated_tokens_out, nanodollars, estimated_nanodollars,
    0, 0, row_number() OVER ()
FROM usage WHERE kind = 'agent';

-- Every pause, grant and reset that this host has given or heard of, as JSON.
CREATE TABLE orders (
    topic TEXT    NOT NULL,
    rank  INTEGER NOT NULL,
    -- Unix milliseconds.
    kept_until INTEGER NOT NULL,
    body  TEXT    NOT NULL,
    PRIMARY KEY (topic, rank)
) STRICT, WITHOUT ROWID;

-- What the store last said of each budget, as JSON. A store that has lost its data is rebuilt from it.
CREATE TABLE leases (
    pool TEXT NOT NULL PRIMARY KEY,
    body TEXT NOT NULL
) STRICT, WITHOUT ROWID;

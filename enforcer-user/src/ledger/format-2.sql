-- What format 2 wrote on top of format-1.sql. Every later version must open it whole, so never edit it.
CREATE TABLE details ( day TEXT NOT NULL, depth INTEGER NOT NULL, agent TEXT NOT NULL, team TEXT NOT NULL, user TEXT NOT NULL, model TEXT NOT NULL, cause TEXT NOT NULL, task TEXT NOT NULL, requests INTEGER NOT NULL, refusals INTEGER NOT NULL, trips INTEGER NOT NULL, tokens INTEGER NOT NULL, estimated_tokens INTEGER NOT NULL, nanodollars INTEGER NOT NULL, estimated_nanodollars INTEGER NOT NULL, peak_requests INTEGER NOT NULL, peak_tokens INTEGER NOT NULL, revision INTEGER NOT NULL, PRIMARY KEY (day, depth, agent, team, user, model, cause, task) ) STRICT, WITHOUT ROWID;
CREATE INDEX details_by_revision ON details (revision);
CREATE TABLE orders ( topic TEXT NOT NULL, rank INTEGER NOT NULL, kept_until INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (topic, rank) ) STRICT, WITHOUT ROWID;
CREATE TABLE leases ( pool TEXT NOT NULL PRIMARY KEY, body TEXT NOT NULL ) STRICT, WITHOUT ROWID;
INSERT INTO details VALUES ('2026-12-25', 2, 'coder', 'red', 'ann', 'gpt-4o', '', 't1', 1,2,3,4,5,6,7,8,9, 10);
INSERT INTO orders VALUES ('pause:team:red', 3596400000001, 253402207200999, '{"at":"2026-12-25T12:00:00Z","action":"pause","target":{"team":"red"},"isolate":false,"until":null,"by":"ada","host":"one","reason":"a loop"}');
INSERT INTO orders VALUES ('grant:usd-per-day:org:org', 3596400002000, 1801224001000, '{"at":"2026-12-25T12:00:01Z","action":"grant","scope":{"kind":"org","name":"org"},"limit":"usd-per-day","amount":5000000000,"until":"2026-12-25T16:00:01Z","by":"ada","host":"one","reason":null}');
INSERT INTO leases VALUES ('usd-per-day:2026-12-25:team:red', '{"epoch":1,"version":2,"size":3,"claim":4,"claims":5,"others":6,"hosts":7,"busy":8,"is_short":true}');
PRAGMA user_version = 2;

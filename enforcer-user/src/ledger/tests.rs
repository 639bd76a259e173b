use super::*;

const HELD: Amount = Amount { input: 1, output: 2, usd: 3 };

fn agent() -> Scope {
    Scope::agent(&Name::new("a'; DROP TABLE usage; --").unwrap())
}

/// Each counter has its own value, so that a swapped column shows.
fn usage(scale: i64) -> Usage {
    Usage(std::array::from_fn(|at| (at as i64 + 1) * scale))
}

fn entry(at: &str, scale: i64) -> Entry {
    Entry {
        user: None,
        spend: Spend { scope: agent(), team: None, usage: usage(scale) },
        at: at.parse().unwrap(),
        mark: Mark { serial: u64::MAX, counters: usage(scale), held: HELD },
    }
}

#[test]
fn usage_adds_up_by_day_and_is_there_after_reopening() {
    let folder = tempfile::tempdir().unwrap();
    let entries = [
        entry("2026-12-24T23:59:59Z", 1),
        entry("2026-12-25T00:00:00Z", 10),
        entry("2026-12-25T09:00:00Z", 100),
    ];
    Ledger::open(folder.path()).unwrap().add(&entries, &TimeZone::UTC).unwrap();

    let ledger = Ledger::open(folder.path()).unwrap();
    let since = |at: &str| {
        ledger.spend(at.parse().unwrap(), Some(&agent())).unwrap().pop().map(|spend| spend.usage)
    };
    assert_eq!(since("2026-12-01T00:00:00Z"), Some(usage(111)));
    assert_eq!(since("2026-12-25T00:00:00Z"), Some(usage(110)));
    assert_eq!(
        since("2026-12-25T05:00:00Z"),
        Some(usage(110)),
        "midnight in another zone frees nothing"
    );
    assert_eq!(since("2026-12-26T00:00:00Z"), None);
    assert_eq!(ledger.standings().unwrap()[&agent()].mark, entries[2].mark);
}

#[test]
fn a_ledger_of_format_1_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    Connection::open(folder.path().join(FILE))
        .unwrap()
        .execute_batch(include_str!("format-1.sql"))
        .unwrap();
    let ledger = Ledger::open(folder.path()).unwrap();
    let (scope, team) = (Scope::agent(&Name::new("coder").unwrap()), Name::new("red").ok());
    let standing = Standing {
        team: team.clone(),
        paused: Pause::Paused,
        mark: Mark { serial: 42, counters: usage(1), held: HELD },
    };
    assert_eq!(ledger.standings().unwrap(), [(scope.clone(), standing)].into());
    assert_eq!(
        ledger.spend(Timestamp::MIN, None).unwrap(),
        [Spend { scope, team, usage: usage(1) }]
    );
}

#[test]
fn a_newer_or_damaged_ledger_is_refused_and_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(FILE);
    let assert_refused = |cause: &str| {
        let before = std::fs::read(&path).unwrap();
        let error = Ledger::open(folder.path()).err().unwrap().to_string();
        assert!(error.contains(cause) && error.contains(FILE), "{error}");
        assert_eq!(std::fs::read(&path).unwrap(), before);
    };
    Connection::open(&path).unwrap().pragma_update(None, "user_version", FORMAT + 1).unwrap();
    assert_refused("upgrade enforcer");
    std::fs::write(&path, "not a database, whatever its name says").unwrap();
    assert_refused("not a database");
}

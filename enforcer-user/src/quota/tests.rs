use std::collections::BTreeMap;

use enforcer_common::account::{Account, Cause, Counter};
use enforcer_common::limit::{Limit, Ring, Shape};
use enforcer_common::{AccountId, LimitId, Meter, Nanos, Period};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const AGENTS: [AccountId; 2] = [AccountId(1), AccountId(2)];
const PROVIDER: AccountId = AccountId(3);
const START: Nanos = Nanos::from_secs(1000);

pub(super) fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(3);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

/// The maps, which outlive a desk.
#[derive(Default)]
struct Maps {
    accounts: [Account; 4],
    limits: Vec<Limit>,
}

impl Store for Maps {
    fn find_account(&self, id: AccountId) -> Option<&Account> {
        self.accounts.get(id.0 as usize)
    }

    fn find_limit(&self, id: LimitId) -> Option<&Limit> {
        self.limits.get(id.0 as usize - 1)
    }

    fn find_ring(&self, _: LimitId) -> Option<&Ring> {
        None
    }
}

impl Maps {
    fn add(&mut self, owners: &[AccountId], shape: Shape, meter: Meter, rate: u64) -> LimitId {
        let limit = Limit::default();
        limit.label(shape, meter, Period::Minute);
        limit.rate.set(rate);
        limit.allowance.refill(0, rate as i64);
        limit.bucket.configure(rate, Nanos::from_secs(60), rate, START);
        self.limits.push(limit);
        for account in owners.iter().map(|id| &self.accounts[id.0 as usize]) {
            account.applied[account.applied_end.get() as usize].set(self.limits.len() as u32);
            account.applied_end.set(account.applied_end.get() + 1);
        }
        LimitId(self.limits.len() as u32)
    }

    fn with_budget(usd: u64) -> Self {
        let mut maps = Self::default();
        maps.add(&AGENTS, Shape::Allowance, Meter::Usd, usd);
        maps
    }

    fn usage(&self, id: AccountId) -> Usage {
        Usage::of(&self.accounts[id.0 as usize])
    }
}

/// Each token of it costs one billionth of a dollar.
fn call(agent: usize, input: u64, output_limit: u64) -> Call {
    Call {
        agent: AGENTS[agent],
        provider: PROVIDER,
        likely_input: input,
        bound: Bound {
            input_tokens: input,
            input_usd: input,
            output_limit,
            choices: 1,
            output_rate: 1_000_000,
            lowest_limit: None,
        },
        max_wait: Nanos::from_secs(30),
        ..Call::default()
    }
}

fn bill(tokens: u64) -> Bill {
    Bill { tokens: Tokens { output: tokens, ..Tokens::default() }, usd: tokens, ..Bill::default() }
}

fn admitted(desk: &mut Desk, maps: &Maps, call: Call) -> Hold {
    desk.arrive(maps, call, START).1.unwrap().unwrap()
}

fn queued(desk: &mut Desk, maps: &Maps, call: Call) -> Ticket {
    let (ticket, outcome) = desk.arrive(maps, call, START);
    assert!(outcome.is_none(), "{outcome:?}");
    ticket
}

fn decided(desk: &mut Desk, maps: &Maps, now: Nanos) -> Vec<(Ticket, Result<(), Denial>)> {
    desk.advance(maps, now)
        .into_iter()
        .map(|(ticket, outcome)| (ticket, outcome.map(drop)))
        .collect()
}

#[test]
fn a_call_waits_for_holds_and_is_refused_at_once_if_even_that_would_not_do() {
    let (mut desk, maps) = (Desk::default(), Maps::with_budget(100));
    let first = admitted(&mut desk, &maps, call(0, 0, 80));
    let second = queued(&mut desk, &maps, call(1, 0, 80));
    let never = Denial::By { cause: Cause::Limit(LimitId(1)), until: Nanos::FOREVER };
    assert_eq!(desk.arrive(&maps, call(0, 0, 101), START).1.unwrap().unwrap_err(), never);
    desk.settle(&maps, first, &bill(20), START);
    assert_eq!(decided(&mut desk, &maps, START), [(second, Ok(()))]);
}

#[test]
fn a_small_call_does_not_pass_a_large_one_that_waits() {
    let (mut desk, maps) = (Desk::default(), Maps::with_budget(100));
    let first = admitted(&mut desk, &maps, call(0, 0, 50));
    let [large, small] = [90, 10].map(|size| queued(&mut desk, &maps, call(0, 0, size)));
    desk.settle(&maps, first, &bill(0), START);
    assert_eq!(decided(&mut desk, &maps, START), [(large, Ok(())), (small, Ok(()))]);
}

#[test]
fn a_wait_ends_at_max_wait_with_a_refusal_that_can_be_retried() {
    let (mut desk, maps) = (Desk::default(), Maps::with_budget(100));
    let _first = admitted(&mut desk, &maps, call(0, 0, 80));
    let second = queued(&mut desk, &maps, call(0, 0, 80));
    assert_eq!(decided(&mut desk, &maps, START + Nanos::from_secs(29)), []);
    let denial =
        Denial::By { cause: Cause::Holds(LimitId(1)), until: START + Nanos::from_secs(31) };
    assert_eq!(decided(&mut desk, &maps, START + Nanos::from_secs(30)), [(second, Err(denial))]);
    assert_eq!(desk.due_at(), None);
}

#[test]
fn a_token_rate_takes_the_input_first_and_settles_into_debt() {
    let (mut desk, mut maps) = (Desk::default(), Maps::default());
    maps.add(&AGENTS[..1], Shape::Bucket, Meter::Tokens, 600);
    let hold = admitted(&mut desk, &maps, call(0, 10, 1_000_000));
    desk.settle(&maps, hold, &bill(700), START);
    let next = queued(&mut desk, &maps, call(0, 10, 1));
    assert_eq!(decided(&mut desk, &maps, START + Nanos::from_millis(10_900)), []);
    assert_eq!(decided(&mut desk, &maps, START + Nanos::from_secs(11)), [(next, Ok(()))]);
}

#[test]
fn a_limit_is_lowered_to_what_is_left_but_not_to_nothing() {
    let (mut desk, maps) = (Desk::default(), Maps::with_budget(100));
    let mut wanting = call(0, 30, 1000);
    wanting.bound.lowest_limit = Some(64);
    let hold = admitted(&mut desk, &maps, wanting);
    assert_eq!((hold.lowered_to, hold.amount.usd), (Some(70), 100));
    desk.settle(&maps, hold, &bill(10), START);
    assert!(desk.arrive(&maps, wanting, START).1.unwrap().is_err());
}

#[test]
fn a_full_queue_refuses_at_once() {
    let (mut desk, maps) = (Desk::default(), Maps::default());
    desk.set_concurrency(AGENTS[0], Some(1));
    let _first = admitted(&mut desk, &maps, call(0, 0, 1));
    (0..queue::MOST_FOR_AN_AGENT).for_each(|_| _ = queued(&mut desk, &maps, call(0, 0, 1)));
    let outcome = desk.arrive(&maps, call(0, 0, 1), START).1;
    assert!(matches!(outcome, Some(Err(Denial::By { cause: Cause::QueueFull, .. }))));
    let _other_agents = admitted(&mut desk, &maps, call(1, 0, 1));
}

#[derive(Clone, Debug)]
enum Step {
    Arrive {
        agent: usize,
        input: u64,
        limit: u64,
        may_lower: bool,
    },
    /// One of the calls under way ends, having cost this many hundredths of its hold.
    Settle(prop::sample::Index, u64),
    HangUp(prop::sample::Index),
    Leave(prop::sample::Index),
    Wait(u64),
    Restart,
}

fn steps(dearest: u64) -> impl Strategy<Value = Vec<Step>> {
    let arrive = (0..2_usize, 0..100_u64, 1..400_u64, any::<bool>()).prop_map(
        |(agent, input, limit, may_lower)| Step::Arrive { agent, input, limit, may_lower },
    );
    let step = prop_oneof![
        12 => arrive,
        8 => (any::<prop::sample::Index>(), 0..=dearest).prop_map(|(at, share)| Step::Settle(at, share)),
        1 => any::<prop::sample::Index>().prop_map(Step::HangUp),
        1 => any::<prop::sample::Index>().prop_map(Step::Leave),
        2 => (0..20_u64).prop_map(Step::Wait),
        1 => Just(Step::Restart),
    ];
    prop::collection::vec(step, 1..150)
}

/// The desk beside a plain record of what it was told.
#[derive(Default)]
struct Model {
    maps: Maps,
    desk: Desk,
    now: Nanos,
    under_way: Vec<Hold>,
    waiting: BTreeMap<Ticket, Nanos>,
    owed: [u64; 2],
    overruns: u64,
}

/// Whose each cap is, what it counts, and its size.
const CAPS: [(&[usize], Meter, u64); 3] =
    [(&[0], Meter::Usd, 1500), (&[1], Meter::Tokens, 1800), (&[0, 1], Meter::Usd, 2800)];

impl Model {
    fn new() -> Self {
        let mut model = Self { now: START, ..Self::default() };
        for (agents, meter, cap) in CAPS {
            model.maps.add(
                &agents.iter().map(|&at| AGENTS[at]).collect::<Vec<_>>(),
                Shape::Allowance,
                meter,
                cap,
            );
        }
        model.maps.add(&[PROVIDER], Shape::Bucket, Meter::Requests, 20);
        model
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Arrive { agent, input, limit, may_lower } => {
                let mut call = call(agent, input, limit);
                call.bound.lowest_limit = may_lower.then_some(10);
                match self.desk.arrive(&self.maps, call, self.now) {
                    (ticket, None) => drop(self.waiting.insert(ticket, self.now)),
                    (_, Some(outcome)) => self.under_way.extend(outcome),
                }
            }
            Step::Settle(at, share) => self.end(at, |held| bill(held.usd * share / 100)),
            Step::HangUp(at) => self.end(at, Bill::estimated),
            Step::Leave(at) if !self.waiting.is_empty() => {
                let ticket = *self.waiting.keys().nth(at.index(self.waiting.len())).unwrap();
                self.waiting.remove(&ticket);
                self.desk.leave(ticket);
            }
            Step::Leave(_) => {}
            Step::Wait(seconds) => self.now = self.now + Nanos::from_secs(seconds),
            Step::Restart => {
                for hold in self.under_way.drain(..) {
                    self.owed[hold.call.agent.0 as usize - 1] += hold.amount.usd;
                }
                (self.desk, self.waiting) = Default::default();
                self.desk.forfeit_the_rest(&self.maps, (1..4).map(AccountId), self.now);
            }
        }
        for (ticket, outcome) in self.desk.advance(&self.maps, self.now) {
            assert!(
                self.waiting.remove(&ticket).is_some(),
                "a call was decided twice, or after it left"
            );
            self.under_way.extend(outcome);
        }
    }

    fn end(&mut self, at: prop::sample::Index, bill: impl Fn(Amount) -> Bill) {
        if !self.under_way.is_empty() {
            let hold = self.under_way.swap_remove(at.index(self.under_way.len()));
            let bill = bill(hold.amount);
            self.owed[hold.call.agent.0 as usize - 1] += bill.usd;
            self.overruns += u64::from(bill.usd > hold.amount.usd);
            self.desk.settle(&self.maps, hold, &bill, self.now);
        }
    }

    fn check(&self) {
        for ((agents, _, cap), limit) in CAPS.into_iter().zip(&self.maps.limits) {
            let spent: u64 = agents.iter().map(|&at| self.owed[at]).sum();
            let holds = self
                .under_way
                .iter()
                .filter(|hold| agents.iter().any(|&at| AGENTS[at] == hold.call.agent));
            let held: u64 = holds.map(|hold| hold.amount.usd).sum();
            assert_eq!((limit.allowance.spent(), limit.held.get()), (spent, held));
            assert!(
                self.overruns != 0 || spent + held <= cap,
                "{spent} spent and {held} held of {cap}"
            );
        }
        let usage = AGENTS.map(|agent| self.maps.usage(agent));
        assert_eq!(usage.map(|usage| usage.on(Meter::Usd)), self.owed);
        assert_eq!(
            usage.iter().map(|usage| usage.get(Counter::RequestsOverran)).sum::<u64>(),
            self.overruns
        );
        assert!(
            self.waiting.values().all(|&since| self.now - since < Nanos::from_secs(30)),
            "past max-wait"
        );
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn spent_plus_held_never_passes_a_cap(steps in steps(100)) {
        let mut model = Model::new();
        for step in steps {
            model.take(step);
            model.check();
        }
        prop_assert_eq!(model.overruns, 0);
    }

    #[test]
    fn a_call_dearer_than_its_hold_is_charged_in_full_and_counted(steps in steps(300)) {
        let mut model = Model::new();
        for step in steps {
            model.take(step);
            model.check();
        }
    }
}

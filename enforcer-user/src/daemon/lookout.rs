//! Keeps the chronicle, and raises the alerts.

use std::collections::BTreeMap;

use anyhow::Result;
use enforcer_common::{AccountId, Nanos};
use jiff::civil::Date;
use tracing::{error, warn};

use super::engine::Engine;
use crate::books::{Block, Reason};
use crate::ledger::{Figures, Ledger, Spend};
use crate::policy::{Kind, Name, Scope};
use crate::quota::{Deed, Instruction, Now, Signature, Target};
use crate::telemetry::{Alert, Alerts, Budget, Cause, Chronicle, Courier, Event, Line, Severity};

const SENT: &str = "alerts";
/// What a crash can lose of the breakdown by user, model and task.
const WRITE: Nanos = Nanos::from_secs(2);
const LOOK: Nanos = Nanos::from_secs(1);
const PRUNE: Nanos = Nanos::from_secs(3600);

pub(super) struct Lookout {
    pub(super) chronicle: Chronicle,
    pub(super) courier: Option<Courier>,
    pub(super) raised: BTreeMap<Severity, u64>,
    sent: Alerts,
    write_at: Nanos,
    look_at: Nanos,
    prune_at: Nanos,
}

impl Lookout {
    pub(super) fn recall(ledger: &Ledger) -> Result<Self> {
        Ok(Self {
            chronicle: Chronicle::default(),
            courier: None,
            raised: BTreeMap::new(),
            sent: ledger.recall(SENT)?.unwrap_or_default(),
            write_at: Nanos::ZERO,
            look_at: Nanos::ZERO,
            prune_at: Nanos::ZERO,
        })
    }

    /// The exact and the estimated dollars of this host.
    pub(super) fn spent_today(&self) -> (Date, [u64; 2]) {
        let Figures { usd, estimated_usd, .. } = self.chronicle.today;
        (self.chronicle.day(), [usd, estimated_usd].map(|it| it.max(0).cast_unsigned()))
    }
}

impl Engine {
    /// Follows the policy's webhook.
    pub(super) fn brief_courier(&mut self) -> Result<()> {
        let source = &self.source;
        self.lookout.courier = match &source.webhook {
            Some(url) => {
                let tls = source.files.tls(&source.policy)?;
                Some(Courier::start(url.clone(), tls, self.host.clone(), source.store.clone()))
            }
            None => None,
        };
        Ok(())
    }

    /// Copies the kernel's counters to the ledger, notes what they were for, and returns them.
    pub(super) fn take_stock(&mut self, now: Now) -> Result<Vec<Spend>> {
        let today = self.accounts.today();
        if self.lookout.chronicle.day() != today {
            self.lookout.chronicle.begin_day(
                today,
                self.accounts.ledger.details(today..=today)?,
                now.boot,
            );
        }
        let moved = self.accounts.fold(now)?;
        for Spend { scope, team, usage } in &moved {
            let figures = Figures::of(*usage);
            if scope.kind == Kind::Agent {
                self.lookout.chronicle.note_spend(&scope.name, team.as_ref(), figures, now.boot);
            }
            self.break_down(scope, figures, now)?;
        }
        let journal = &self.metering.outlets.journal;
        for (line, figures) in journal.turn_page(|agent| self.agents.contains_key(agent)) {
            self.announce_refusals(&line, figures.refusals);
            let team = self.agents.get(&line.agent).and_then(|agent| agent.team.as_ref());
            self.lookout.chronicle.note_line(line, team, figures, now.boot);
        }
        Ok(moved)
    }

    /// Brings the ledger up to date, for `report`.
    pub(super) fn flush(&mut self, now: Now) {
        self.lookout.write_at = Nanos::ZERO;
        self.fold(now);
    }

    pub(super) fn write_history(&mut self, now: Now) -> Result<()> {
        let Self { lookout, accounts, agents, .. } = self;
        if now.boot < lookout.write_at {
            return Ok(());
        }
        if let Some(liaison) = &mut self.liaison {
            liaison.keep(accounts, now)?;
        }
        if lookout.chronicle.unwritten().len() != 0 {
            accounts.ledger.add_details(lookout.chronicle.unwritten())?;
            lookout.chronicle.note_written();
        }
        lookout.chronicle.keep_those_of(|agent| {
            agents.contains_key(agent) || accounts.directory.find(&Scope::agent(agent)).is_some()
        });
        if now.boot >= lookout.prune_at {
            let (today, wall) = (accounts.today(), accounts.dated(now).wall);
            accounts.ledger.prune(self.source.policy.retention, today, wall)?;
            lookout.prune_at = now.boot + PRUNE;
        }
        lookout.write_at = now.boot + WRITE;
        Ok(())
    }

    pub(super) fn raise_alerts(&mut self, now: Now) -> Result<()> {
        if now.boot < self.lookout.look_at {
            return Ok(());
        }
        self.lookout.look_at = now.boot + LOOK;
        let cause = |agent: &Name| {
            let id = self.accounts.directory.find(&Scope::agent(agent))?;
            Some(self.obstacle(agent, id, now).ok()??.message)
        };
        let mut raised = self.lookout.chronicle.alerts(cause, now.boot);
        raised.extend(self.accounts.budgets(Budget::WARNING)?.iter().filter_map(Alert::on_budget));
        raised.extend(self.guard_soft_budget(now));

        let (repeat, wall) = (self.source.policy.alerts.repeat, self.accounts.dated(now).wall);
        let news = self.lookout.sent.sift(raised, repeat, wall);
        for alert in &news {
            match alert.severity {
                Severity::Warning => warn!("alert: {}", alert.message),
                grave => error!("{} alert: {}", grave.word(), alert.message),
            }
            *self.lookout.raised.entry(alert.severity).or_default() += 1;
            self.lookout.courier.iter().for_each(|courier| courier.send(alert.clone()));
            self.metering.outlets.herald.announce(Event::Alert(alert.clone()));
        }
        if news.is_empty() {
            Ok(())
        } else {
            self.accounts.ledger.remember(SENT, &self.lookout.sent)
        }
    }

    /// Pauses at most once in a day, so that an operator's `resume` stands.
    fn guard_soft_budget(&mut self, now: Now) -> Option<Alert> {
        let (soft, (day, here)) =
            (self.source.policy.alerts.soft_usd_per_day?, self.lookout.spent_today());
        let elsewhere = self.liaison.as_ref().map_or([0; 2], |it| it.spent_elsewhere(day));
        let today = Some(self.accounts.calendar.today().clone())
            .filter(|_| day == self.accounts.today())?;
        let (alert, pauses) =
            Alert::on_soft_budget(soft, [0, 1].map(|at| here[at] + elsewhere[at]), today.end)?;
        let last = self.accounts.orders.last_on(&Target::Emergency);
        if pauses && last.is_none_or(|order| order.at < today.start) {
            let instruction = Instruction {
                deed: Deed::Pause { target: Target::Emergency, isolate: false },
                lasts: today.end.duration_since(self.accounts.dated(now).wall).try_into().ok(),
                signature: Signature {
                    by: Name::tamed("enforcer")?,
                    host: self.host.clone(),
                    reason: Name::tamed("spend is 50% past soft-usd-per-day"),
                },
            };
            self.give(instruction, now).err().iter().for_each(|error| error!("{error:#}"));
        }
        Some(alert)
    }

    /// The kernel only counts, so for an agent in kernel mode the rest is put together here.
    fn break_down(&mut self, scope: &Scope, figures: Figures, now: Now) -> Result<()> {
        let own = (scope.kind == Kind::Agent).then(|| scope.name.clone());
        let Some(name) = own.or_else(|| Some(scope.as_purse()?.0)) else { return Ok(()) };
        let Some(agent) = self.agents.get(&name).filter(|it| !it.mode.is_metered()) else {
            return Ok(());
        };
        let (line, journal) =
            (Line { user: agent.user.clone(), ..Line::of(&name) }, &self.metering.outlets.journal);
        let admitted = Figures { refusals: 0, ..figures };
        if scope.kind == Kind::Agent && line.user.is_some() && admitted != Figures::default() {
            journal.note(line.clone(), admitted);
        }
        let id = self.accounts.directory.find(scope).filter(|_| figures.refusals > 0);
        if let Some(block) = id.map(|id| self.obstacle(&name, id, now)).transpose()?.flatten() {
            let Block { reason, limit, scope: of, .. } = block;
            let status =
                if reason == Reason::Protocol { "not_allowed" } else { reason.why().word() };
            let line = Line { cause: Some(Cause { status, limit, scope: of }), ..line };
            match scope.kind {
                Kind::Agent => {
                    journal.note(line, Figures { refusals: figures.refusals, ..Figures::default() })
                }
                _ => self.announce_refusals(&line, figures.refusals),
            }
        }
        Ok(())
    }

    fn announce_refusals(&mut self, line: &Line, calls: i64) {
        let Some(cause) = line.cause.clone().filter(|_| calls > 0) else { return };
        let (agent, task_id) = (line.agent.clone(), line.task.clone());
        let is_the_agents =
            cause.scope.is_some() || (cause.limit.is_none() && cause.status != "not_allowed");
        if is_the_agents && self.agents.get(&agent).is_some_and(|it| it.parking.is_none()) {
            self.valet.note_refused(&agent);
        }
        self.metering.outlets.herald.announce(Event::Refused { agent, task_id, cause, calls });
    }

    fn obstacle(&self, agent: &Name, id: AccountId, now: Now) -> Result<Option<Block>> {
        let records = &self.accounts.records;
        Block::behind_refusals(records, agent, records.account(id)?, now)
    }
}

//! The event loop.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use enforcer_common::Nanos;
use enforcer_common::account::Pause;
use serde_json::{Value, to_value};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};
use tracing::{info, warn};

use super::absent;
use super::engine::{Duty, Engine};
use super::policy_file::PolicyFile;
use super::source::Source;
use crate::control::{Call, Request, Server};
use crate::discovery::{Answers, CgroupWatch, resolve};
use crate::folders::{Folders, Locks};
use crate::kernel::{Feeds, host, interfaces, process, readiness_of};
use crate::quota::Now;
use crate::text::count;

const TICK: Duration = Duration::from_millis(100);
/// What a reboot can lose of the spend.
const FOLD: Nanos = Nanos::from_millis(500);
/// A backstop: new cgroups are noticed at once.
const RESCAN: Nanos = Nanos::from_secs(2);
const RESOLVE: Nanos = Nanos::from_secs(30);
/// `status` and `run` wait for the first try at a policy's names.
const FIRST_TRY: Duration = Duration::from_millis(1800);
const LATER_TRIES: Duration = Duration::from_secs(15);
/// How long a daemon that `run` started waits for that run, and after the last one for its sockets.
const FIRST_RUN: Nanos = Nanos::from_secs(5);
const LAST_SOCKETS: Nanos = Nanos::from_secs(1);
/// Events that are read in one go, so that a flood of them starves nothing else.
const EVENT_BATCH: usize = 1024;

pub(super) struct Daemon {
    engine: Engine,
    feeds: Feeds,
    server: Server,
    file: Option<PolicyFile>,
    watch: CgroupWatch,
    interfaces: interfaces::Watch,
    signals: [Signal; 3],
    lookups: JoinSet<Answers>,
    /// The names of the latest lookup.
    asked: BTreeSet<String>,
    is_first_try: bool,
    /// Calls whose answer would be stale while the policy or its names are still being read.
    waiting: Vec<Call>,
    /// When each periodic job is next due.
    fold_at: Nanos,
    rescan_at: Nanos,
    resolve_at: Nanos,
    /// For a daemon that `run` started: when to leave if no run has come or is left.
    leave_at: Option<Nanos>,
}

impl Daemon {
    pub(super) fn new(
        engine: Engine,
        feeds: Feeds,
        server: Server,
        file: Option<PolicyFile>,
        transient: bool,
    ) -> Result<Self> {
        let [hangup, interrupt, terminate] =
            [SignalKind::hangup(), SignalKind::interrupt(), SignalKind::terminate()].map(signal);
        Ok(Self {
            engine,
            feeds,
            server,
            file,
            watch: CgroupWatch::new()?,
            interfaces: interfaces::Watch::new()?,
            signals: [hangup?, interrupt?, terminate?],
            lookups: JoinSet::new(),
            asked: BTreeSet::new(),
            is_first_try: false,
            waiting: Vec::new(),
            fold_at: Nanos::ZERO,
            rescan_at: Nanos::ZERO,
            resolve_at: Nanos::ZERO,
            leave_at: transient.then(|| host::now().boot + FIRST_RUN),
        })
    }

    pub(super) async fn serve(mut self, folders: &Folders, locks: Locks) -> Result<()> {
        self.policy_applied("is in force");
        let detach_call = self.until_stopped().await?;
        self.engine.metering.stop(&self.engine.accounts.records).await;
        self.engine.fold(host::now());
        let Self { engine, feeds, mut server, .. } = self;
        // The maps and programs go when their last descriptor does, which must be before the answer.
        drop((engine, feeds));
        match detach_call {
            Some(call) => {
                info!("detaching");
                server.answer(call, absent::remove_all(folders).map(Value::from));
            }
            None => info!("stopping; the hooks stay in force until `enforcer detach`"),
        }
        let answered = server.close();
        drop(locks);
        answered.await;
        Ok(())
    }

    /// Returns the call that asked to detach, if that is why it stopped.
    async fn until_stopped(&mut self) -> Result<Option<Call>> {
        let events = readiness_of(&self.feeds.events)?;
        let log = readiness_of(&self.feeds.log)?;
        let cgroups = readiness_of(&self.watch)?;
        let interfaces = readiness_of(&self.interfaces)?;
        let mut tick = interval(TICK);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);

        loop {
            let [hangup, interrupt, terminate] = &mut self.signals;
            tokio::select! {
                _ = tick.tick() => if self.tick(host::now()) {
                    return Ok(None);
                },
                ready = events.readable() => if self.read_events() {
                    ready?.clear_ready();
                } else {
                    tokio::task::yield_now().await;
                },
                ready = log.readable() => {
                    self.feeds.log.flush();
                    ready?.clear_ready();
                }
                ready = cgroups.readable() => {
                    self.watch.drain();
                    ready?.clear_ready();
                    self.rescan(host::now());
                }
                ready = interfaces.readable() => {
                    self.interfaces.drain();
                    ready?.clear_ready();
                    self.engine.guarding.forget_interfaces();
                    self.engine.guard(host::now());
                }
                Some(Ok(answers)) = self.lookups.join_next() => {
                    self.engine.learn(&answers, host::now());
                    self.is_first_try = false;
                }
                call = self.server.next() => match call.request {
                    Request::Detach => return Ok(Some(call)),
                    Request::Status | Request::Enter(_) => {
                        self.check_file(host::now());
                        self.waiting.push(call);
                    }
                    _ => self.answer(call),
                },
                _ = hangup.recv() => self.reload(host::now()),
                _ = interrupt.recv() => return Ok(None),
                _ = terminate.recv() => return Ok(None),
            }
            if !self.is_first_try && !self.file.as_ref().is_some_and(PolicyFile::is_changing) {
                std::mem::take(&mut self.waiting).into_iter().for_each(|call| self.answer(call));
            }
        }
    }

    /// Returns true when it is time to leave.
    fn tick(&mut self, now: Now) -> bool {
        self.check_file(now);
        self.engine.observe(now);
        if now.boot >= self.fold_at {
            self.fold_at = now.boot + FOLD;
            self.engine.fold(now);
        }
        let is_idle =
            self.leave_at.is_some() && self.engine.runs.is_empty() && self.waiting.is_empty();
        if now.boot >= self.rescan_at || is_idle {
            self.rescan(now);
        }
        if now.boot >= self.resolve_at && self.lookups.is_empty() {
            self.resolve(LATER_TRIES, now);
        }
        match &mut self.leave_at {
            Some(at) if !is_idle => *at = now.boot + LAST_SOCKETS,
            Some(at) => return now.boot >= *at,
            None => {}
        }
        false
    }

    /// Returns true once the ring is empty.
    fn read_events(&mut self) -> bool {
        let events: Vec<_> = self.feeds.events.by_ref().take(EVENT_BATCH).collect();
        self.engine.end(events.iter().copied().filter(|event| event.cookie != 0));
        if events.iter().any(|event| event.is_call != 0) {
            self.engine.metering.look_soon();
        }
        if events.iter().any(|event| event.cookie == 0 && event.is_call == 0) {
            self.engine.observe(host::now());
        }
        events.len() < EVENT_BATCH
    }

    fn answer(&mut self, call: Call) {
        let answer = self.handle(&call.request, host::now());
        self.server.answer(call, answer);
    }

    fn handle(&mut self, request: &Request, now: Now) -> Result<Value> {
        Ok(match request {
            Request::Status => {
                self.rescan(now);
                to_value(self.engine.status(self.file.as_ref().map(PolicyFile::path), now)?)?
            }
            Request::Stats { agent } => {
                to_value(self.engine.accounts.books().stats(agent.as_ref(), now)?)?
            }
            Request::Outlook { agent } => {
                self.look_afresh(now);
                to_value(self.engine.outlook(agent.as_ref())?)?
            }
            &Request::Pause { ref agent, paused, isolate } => {
                // Who shares which interface has to be known before any is cut off.
                if isolate {
                    self.look_afresh(now);
                }
                let mut books = self.engine.accounts.books();
                let stored = books.set_paused(agent, Pause::asked_for(paused, isolate));
                let stats = books.stats(Some(agent), now)?;
                info!("agent {agent} is {}", if paused { "paused" } else { "resumed" });
                self.engine.observe(now);
                self.engine.guard(now);
                stored.and(Ok(to_value(stats)?))?
            }
            Request::Enter(run) => {
                let warnings = self.engine.enter(run.clone(), now)?;
                if !self.engine.names_to_resolve().is_subset(&self.asked) {
                    self.resolve(FIRST_TRY, now);
                }
                to_value(warnings)?
            }
            Request::Detach => bail!("the event loop detaches, since it has to stop for that"),
            Request::Sweep => {
                // A run may end within one tick, and its refusals belong in the log all the same.
                self.engine.observe(now);
                self.rescan(now);
                self.leave_at = self.leave_at.map(|_| now.boot + LAST_SOCKETS);
                Value::Null
            }
        })
    }

    fn rescan(&mut self, now: Now) {
        self.rescan_at = now.boot + RESCAN;
        self.watch.cover(&self.engine.placement.cgroups, self.engine.layout.keys());
        self.engine.rescan(now);
    }

    /// Nothing tells the daemon of a change inside an agent's network, so an answer must not rest on
    /// what it saw before.
    fn look_afresh(&mut self, now: Now) {
        self.engine.guarding.forget_interfaces();
        self.engine.guard(now);
    }

    fn check_file(&mut self, now: Now) {
        if self.file.as_mut().is_some_and(|file| file.is_due(now.boot)) {
            self.reload(now);
        }
    }

    fn reload(&mut self, now: Now) {
        let Some(file) = &self.file else {
            return warn!("there is no policy file to reload");
        };
        let outcome = Source::read(file.path()).and_then(|source| self.engine.reload(source, now));
        if outcome.is_ok() {
            self.policy_applied("is reloaded");
        }
        self.engine.report(
            Duty::Policy,
            outcome.context("the reload failed, so the old policy stays in force"),
        );
    }

    fn policy_applied(&mut self, how: &str) {
        let now = host::now();
        let agents = count(self.engine.agents.len() as u64 - 1, "agent");
        info!("the policy {how}, with {agents}");
        for warning in self.engine.source.policy.advice(self.engine.agents.iter()) {
            warn!("{warning}");
        }
        self.engine.guarding.forget_interfaces();
        self.rescan(now);
        process::release_freed_memory();
        self.is_first_try = true;
        self.resolve(FIRST_TRY, now);
    }

    fn resolve(&mut self, patience: Duration, now: Now) {
        self.resolve_at = now.boot + RESOLVE;
        // Dropping the old set cancels a lookup of the names of an earlier policy.
        self.lookups = JoinSet::new();
        self.asked = self.engine.names_to_resolve();
        self.lookups.spawn(resolve(self.asked.clone(), patience));
    }
}

//! The agents that `run` starts.

use anyhow::{Result, bail};
use tracing::{info, warn};

use super::engine::Engine;
use crate::control::Run;
use crate::policy::Flags;
use crate::quota::Now;
use crate::text::list;

impl Engine {
    /// Enforces on the cgroup of a run, and returns the warnings about its agent.
    pub(super) fn enter(&mut self, run: Run, now: Now) -> Result<Vec<String>> {
        let name = run.agent.clone();
        let mut others =
            self.runs.iter().filter(|other| other.agent == name && other.cgroup != run.cgroup);
        let differs = others.any(|other| other.flags != run.flags);
        self.runs.retain(|other| other.cgroup != run.cgroup);
        self.runs.push(run.clone());
        let applied = self.apply(now).and_then(|()| match self.placement.failures.first() {
            Some(failure) => bail!("{failure}"),
            None if self.placement.missing.contains(&run.cgroup) => {
                bail!("the daemon cannot see the cgroup {}", run.cgroup)
            }
            None => Ok(()),
        });
        if let Err(error) = applied {
            self.runs.pop();
            let _ = self.apply(now);
            return Err(error);
        }
        self.guard(now);
        info!("agent {name} is running in the cgroup {}", run.cgroup);
        let mut warnings =
            self.source.policy.surprises(self.agents.get_key_value(&name).into_iter());
        warnings.extend(differs.then(|| {
            format!("agent {name} is already running with other flags; its runs share one quota, and the latest wins where they set the same limit")
        }));
        let placed = self.source.policy.agents.get(&name).filter(|agent| !agent.cgroups.is_empty());
        if let Some(agent) = placed.filter(|_| run.flags != Flags::default()) {
            let cgroups = list(&agent.cgroups);
            let warning = format!(
                "agent {name} also has {cgroups} in the policy; the limits of this run apply there too while it lasts"
            );
            warn!("{warning}");
            warnings.push(warning);
        }
        Ok(warnings)
    }

    /// A run lasts until its cgroup is empty, so what its command leaves behind stays limited.
    pub(super) fn drop_finished_runs(&mut self) -> bool {
        let cgroups = &self.placement.cgroups;
        let finished: Vec<_> =
            self.runs.extract_if(.., |run| !cgroups.has_processes(&run.cgroup)).collect();
        for run in &finished {
            info!("agent {} has left the cgroup {}", run.agent, run.cgroup);
            cgroups.remove(&run.cgroup);
        }
        !finished.is_empty()
    }
}

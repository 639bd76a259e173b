//! Finds out where agents, their interfaces and their destinations are, and tells the kernel.

mod containers;
mod dns;
mod fences;
mod guarding;
mod placement;
mod providers;
mod strays;
mod survey;
pub(crate) mod tenants;
mod watch;

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) use containers::WorkloadId;
pub(crate) use containers::{Census, News, Registry, Workload, follow};
pub(crate) use dns::{Answers, Resolved, resolve};
pub(crate) use fences::Fences;
pub(crate) use guarding::Guarding;
pub(crate) use placement::{Layout, Placement};
pub(crate) use providers::Providers;
pub(crate) use strays::Strays;
pub(crate) use survey::{Coverage, Roster};
pub(crate) use watch::CgroupWatch;

//! Follows an engine that speaks Docker's API.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::Path;

use anyhow::{Result, bail};
use bollard::models::{
    ContainerSummary, ContainerSummaryStateEnum as State, SystemInfoCgroupDriverEnum,
};
use bollard::query_parameters::{EventsOptions, ListContainersOptions};
use bollard::{API_DEFAULT_VERSION, Docker};
use futures_util::TryStreamExt as _;
use nix::unistd::Pid;

use super::layouts::{self, WorkloadId};
use super::{News, Wire, Workload};
use crate::kernel::Cgroups;
use crate::policy::{CgroupPath, Labelling, Labels};

const PATIENCE_SECONDS: u64 = 10;
/// `create` comes before the container has a cgroup. `start` comes after it has begun to run.
const EVENTS: [&str; 7] = ["create", "start", "rename", "die", "died", "destroy", "remove"];

pub(super) async fn follow(socket: &Path, wire: &mut Wire) -> Result<Infallible> {
    let socket = socket.to_string_lossy();
    let docker = Docker::connect_with_unix(&socket, PATIENCE_SECONDS, API_DEFAULT_VERSION)?;
    let docker = docker.negotiate_version().await?;
    let components = docker.version().await?.components.unwrap_or_default();
    let root = layouts::root_of_engine(
        components.iter().any(|component| component.name.contains("Podman")),
        docker.info().await?.cgroup_driver == Some(SystemInfoCgroupDriverEnum::SYSTEMD),
    );

    // The engine replays what happens between the listing and the start of the watch.
    let since = Some((jiff::Timestamp::now().as_second() - 1).to_string());
    let all = list(&docker, None).await?;
    wire.send(News::Listed(all, CgroupPath::new(root).into_iter().collect())).await?;
    let filters = [("type", &["container"][..]), ("event", &EVENTS)];
    let filters =
        filters.map(|(key, values)| (key.into(), values.iter().map(|&v| v.into()).collect()));
    let mut events =
        docker.events(Some(EventsOptions { since, until: None, filters: Some(filters.into()) }));
    while let Some(event) = events.try_next().await? {
        let Some(id) = event.actor.and_then(|actor| actor.id) else { continue };
        // Not inspected, which would wait for as long as the container is starting.
        let listed = list(&docker, Some(&id)).await?.pop();
        wire.send(listed.map_or(News::Gone(id), |one| News::Changed(one.into()))).await?;
    }
    bail!("its events have ended")
}

async fn list(docker: &Docker, id: Option<&str>) -> Result<Vec<Workload>> {
    let filters = id.map(|id| HashMap::from([("id".into(), vec![id.into()])]));
    let options = ListContainersOptions { all: true, filters, ..Default::default() };
    let mut all: Vec<_> =
        docker.list_containers(Some(options)).await?.into_iter().map(workload).collect();
    for one in all.iter_mut().filter(|one| one.is_running && one.labelling.is_agent()) {
        one.home = home_of(docker, one).await;
    }
    Ok(all)
}

fn workload(container: ContainerSummary) -> Workload {
    let uid = container.id.unwrap_or_default();
    let name = container.names.iter().flatten().min_by_key(|name| name.len());
    Workload {
        name: name.map_or(uid.as_str(), |name| name.trim_start_matches('/')).into(),
        labelling: Labelling {
            own: Labels::among(container.labels.iter().flatten()),
            ..Labelling::default()
        },
        is_running: matches!(container.state, Some(State::RUNNING | State::PAUSED)),
        id: WorkloadId(uid.clone()),
        uid,
        ..Workload::default()
    }
}

/// For a container that is under no root. One that has just ended has none.
async fn home_of(docker: &Docker, workload: &Workload) -> Option<CgroupPath> {
    let process = docker.inspect_container(&workload.uid, None).await.ok()?.state?.pid?;
    let path = Cgroups::home_of(Pid::from_raw(process.try_into().ok()?)).ok()?;
    layouts::home_in(&path, &workload.id)
}

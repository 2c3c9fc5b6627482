//! Brings changed files into effect, and checks that what reads them still works.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use tokio::time::sleep;

use super::{Files, static_pods};
use crate::base::failure::{Failure, Reason, Result};
use crate::format::args::Component;
use crate::host::Root;
use crate::host::systemd::{AGENT, KUBELET, Systemd};
use crate::kubeadm::Role;
use crate::node::pods::Survey;
use crate::node::{kubelet, kubelet_minor, membership, runtime};

/// A unit that fails on its config does so well within this.
const SETTLING: Duration = Duration::from_secs(1);
const KUBELET_START: Duration = Duration::from_secs(60);
const ETCD: &str = "etcd.service";
const RUNTIMES: [&str; 4] = ["containerd.service", "crio.service", "docker.service", "cri-docker.service"];

/// What to do if the kubelet that would start has a new minor version, and so would restart the control plane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NewKubelet {
    Refuse,
    /// The files are written, and it reads them whenever someone starts it.
    LeaveUnstarted,
    /// It is known to be one, and this node has its turn.
    HandOver,
}

/// What a restart has to show before it counts as done. Of several, each comes after those that it needs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Activation {
    Unit,
    /// The runtime of a node, which must still be able to start a pod.
    Runtime,
    Kubelet,
    StaticPod,
}

impl Activation {
    /// Nothing for the agent itself, nor for the kubelet before a join, which is kubeadm's to start.
    fn of(unit: &str, has_joined: bool) -> Option<Self> {
        match unit {
            AGENT => None,
            _ if unit.starts_with(static_pods::PREFIX) => has_joined.then_some(Self::StaticPod),
            KUBELET => has_joined.then_some(Self::Kubelet),
            _ if has_joined && RUNTIMES.contains(&unit) => Some(Self::Runtime),
            _ => Some(Self::Unit),
        }
    }
}

/// Unit files, their drop-ins, systemd's own settings and Podman's generated units.
fn needs_daemon_reload(path: &Path) -> bool {
    ["/systemd/system", "/containers/systemd/"].iter().any(|place| path.to_string_lossy().contains(place))
}

/// Gives the units that it restarted. After an interrupted apply there is no telling whether systemd is up to date.
pub async fn restart(files: &Files<'_>, was_interrupted: bool) -> Result<Vec<String>> {
    let Files { root, record, has_joined, new_kubelet, .. } = files;
    let changed = &Vec::from_iter(record.pending.keys());
    let Some(systemd) = Systemd::of(root) else { return Ok(Vec::new()) };
    if was_interrupted
        || changed.iter().any(|path| needs_daemon_reload(path) || needs_daemon_reload(&root.follow(path)))
    {
        systemd.control(&["daemon-reload"]).await?;
    }
    let mut units = record.owed_restarts.clone();
    // `restart: [etcd]` means the unit on a machine that runs etcd as one.
    if units.contains(&static_pods::name_of(Component::Etcd)) && systemd.unit(ETCD).await?.active_state == "active" {
        units.insert(ETCD.to_owned());
    }
    let ordered: BTreeSet<_> =
        units.iter().filter_map(|unit| Some((Activation::of(unit, *has_joined)?, unit))).collect();
    let (mut first_failure, mut spared) = (None, None);
    for &(activation, unit) in ordered.iter().filter(|(activation, _)| *activation != Activation::StaticPod) {
        tracing::info!("restarting {unit}");
        let restarted = match activation {
            Activation::Kubelet => restart_kubelet(root, *new_kubelet).await.map_err(|failure| failure.message),
            _ => restart_one(root, systemd, activation, unit).await.map(|()| true),
        };
        match restarted {
            Ok(true) => {}
            Ok(false) => spared = Some(unit),
            Err(why) => {
                first_failure
                    .get_or_insert(Failure::new(Reason::RestartFailed, format!("{unit} did not come back: {why}")));
            }
        }
    }
    let pods: Vec<_> = ordered.iter().filter_map(|(_, name)| name.strip_prefix(static_pods::PREFIX)).collect();
    first_failure.map_or(Ok(()), Err)?;
    static_pods::restart(root, &pods, changed).await?;
    Ok(ordered.into_iter().map(|(_, unit)| unit).filter(|unit| Some(*unit) != spared).cloned().collect())
}

/// This may be the service itself, so it comes after the apply has been recorded as done.
pub async fn restart_agent(root: &Root, units: &BTreeSet<String>) -> Result<()> {
    match Systemd::of(root) {
        Some(systemd) if units.contains(AGENT) && systemd.unit(AGENT).await?.is_loaded => {
            systemd.control(&["try-restart", "--no-block", AGENT]).await
        }
        _ => Ok(()),
    }
}

async fn stays_unstarted(root: &Root) -> bool {
    if kubelet_minor::check_restart(root).await.is_ok() {
        return false;
    }
    // Someone may be starting it at this moment, on the files as they were.
    if !kubelet::is_stopped(root).await {
        let _ = kubelet::wait_for(root, kubelet::check_stays_up, KUBELET_START).await;
    }
    let checked = kubelet_minor::check_restart(root).await;
    checked.inspect_err(|failure| tracing::warn!("the kubelet is not restarted: {}", failure.message)).is_err()
}

/// Restarts the kubelet of a node that has joined, and waits until it stays up. Says whether it did.
pub async fn restart_kubelet(root: &Root, new_kubelet: NewKubelet) -> Result<bool> {
    let Some(systemd) = Systemd::of(root) else { return Ok(false) };
    match new_kubelet {
        NewKubelet::Refuse => kubelet_minor::check_restart(root).await?,
        NewKubelet::LeaveUnstarted if stays_unstarted(root).await => return Ok(false),
        NewKubelet::LeaveUnstarted => {}
        NewKubelet::HandOver => membership::await_other_voters(root).await,
    }
    start_anew(systemd, KUBELET).await.map_err(|why| Failure::new(Reason::KubeletUnhealthy, why))?;
    // Only a kubelet that is known to start is worth stopping the control plane for.
    kubelet::wait_for(root, kubelet::check_stays_up, KUBELET_START).await?;
    if new_kubelet == NewKubelet::HandOver {
        return static_pods::hand_over(root).await.map(|()| true);
    }
    sleep(SETTLING).await;
    kubelet::wait_for(root, kubelet::check_stays_up, KUBELET_START).await.map(|()| true)
}

/// Fails if the control plane runs, and there is no kubelet to start it again once it has been stopped.
pub async fn check_pods_would_return(root: &Root) -> Result<()> {
    if Systemd::of(root).is_none() || !Survey::take(root).await.has_control_plane() {
        return Ok(());
    }
    let limit = if kubelet::is_stopped(root).await { Duration::ZERO } else { KUBELET_START };
    kubelet::wait_for(root, kubelet::check_stays_up, limit).await.map_err(|failure| {
        let message =
            format!("the control plane is left as it runs, since nothing would start it again: {}", failure.message);
        Failure::new(failure.reason, message).hint("bring the kubelet back first")
    })
}

async fn restart_one(root: &Root, systemd: Systemd, activation: Activation, unit: &str) -> Result<(), String> {
    let settings = kubelet::Settings::read(root);
    let starts_pods = async || runtime::check_sandbox(root, settings.runtime_endpoint(), Role::Worker).await;
    let started_pods = activation == Activation::Runtime && starts_pods().await.is_ok();
    start_anew(systemd, unit).await?;
    let settled = async {
        let started = systemd.unit(unit).await?;
        sleep(SETTLING).await;
        let now = systemd.unit(unit).await?;
        Ok::<_, Failure>(!now.has_crashed() && (now.invocation == started.invocation || now.active_state == "inactive"))
    };
    match settled.await {
        Ok(true) if started_pods => starts_pods().await.map(drop).map_err(|failure| failure.message),
        Ok(true) => Ok(()),
        _ => Err(last_words(systemd, unit).await),
    }
}

async fn start_anew(systemd: Systemd, unit: &str) -> Result<(), String> {
    // A unit that has hit its start limit refuses to start, even with good files.
    let _ = systemd.control(&["reset-failed", "--", unit]).await;
    match systemd.restart(unit).await {
        Ok(()) => Ok(()),
        Err(failure) if failure.message.contains("not found") => Err(failure.message),
        Err(_) => Err(last_words(systemd, unit).await),
    }
}

async fn last_words(systemd: Systemd, unit: &str) -> String {
    crate::base::logs::last_error(&systemd.journal(unit, 30, "cat").await)
}

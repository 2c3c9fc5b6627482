//! Restarts static pods on their new files, and waits until they are ready.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep, timeout};

use crate::base::failure::{Failure, Reason, Result};
use crate::format::args::Component;
use crate::host::{Root, paths};
use crate::kubeadm::images;
use crate::net::cri::Container;
use crate::net::http::{Client, Tls, Trust};
use crate::node::pods::{self, Manifest, Survey};
use crate::node::{health, kubelet_minor, membership, runtime};

/// Sets a static pod's name apart from a unit's.
pub const PREFIX: &str = "pod/";
const LOOK: Duration = Duration::from_millis(200);
/// The kubelet's own.
const GRACE: Duration = Duration::from_secs(30);
/// An API server would sit out its whole grace for its open watches. Requests in flight get this long: more where
/// other servers carry the load meanwhile.
const DRAIN_ALONE: Duration = Duration::from_secs(5);
const DRAIN_BESIDE_OTHERS: Duration = Duration::from_secs(12);
/// kubeadm's own.
const READY_WITHIN: Duration = Duration::from_secs(240);
/// A container without a probe counts as ready once it has run this long.
const SETTLING: Duration = Duration::from_secs(2);

pub fn name_of(component: Component) -> String {
    format!("{PREFIX}{component}")
}

/// Whether any of these restarts is one of the control plane's.
pub fn has_control_plane(restarts: &BTreeSet<String>) -> bool {
    Component::CONTROL_PLANE.into_iter().any(|component| restarts.contains(&name_of(component)))
}

struct Pod {
    path: PathBuf,
    manifest: Manifest,
    component: Option<Component>,
    /// A container from before this runs on the old files.
    since: SystemTime,
    /// When its manifest was written, if that is among the changed files.
    rewritten: Option<SystemTime>,
}

impl Pod {
    fn find(root: &Root, name: &str, changed: &[&PathBuf]) -> Option<Self> {
        let (path, manifest) = pods::manifests(root).into_iter().find(|(_, manifest)| manifest.name() == name)?;
        let written_at = |file: &Path| root.follow(file).metadata().ok()?.modified().ok();
        let rewritten = written_at(&path).filter(|_| changed.contains(&&path));
        let others = changed.iter().filter(|file| !file.starts_with(paths::MANIFESTS));
        let since = others.filter_map(|file| written_at(file)).chain(rewritten).max().unwrap_or_else(SystemTime::now);
        let component = Component::CONTROL_PLANE.into_iter().find(|component| component.program() == name);
        Some(Self { path, manifest, component, since, rewritten })
    }

    /// Whether the kubelet stops them by itself. A rollback also names manifests that were never written.
    fn has_new_manifest(&self, old: &[Container]) -> bool {
        self.rewritten.is_some_and(|written| old.iter().all(|container| container.created() < written))
    }

    fn failed(&self, why: &str) -> Failure {
        Failure::new(Reason::RestartFailed, format!("{} did not come back: {why}", self.manifest.name()))
    }

    /// The starts of each container, oldest first.
    fn starts<'s>(&self, survey: &'s Survey) -> impl Iterator<Item = Vec<&'s Container>> {
        let names = self.manifest.containers().iter().filter_map(|container| container.get_str("name"));
        names.map(|name| survey.starts(self.manifest.name(), name))
    }

    async fn old(&self, root: &Root) -> Vec<Container> {
        let (survey, mut old) = (Survey::take(root).await, Vec::new());
        for mut starts in self.starts(&survey) {
            let latest = starts.pop();
            // A new kubelet starts its pod beside the one that the kubelet before it has left.
            starts.retain(|start| start.is_running());
            old.extend(starts.into_iter().chain(latest).filter(|start| start.created() < self.since).cloned());
        }
        old
    }

    async fn stop(&self, root: &Root) {
        let Ok(runtime) = runtime::of_kubelet(root).await else {
            return;
        };
        let old = self.old(root).await;
        let has_new_manifest = self.has_new_manifest(&old);
        let stop =
            async |grace| drop(futures_util::future::join_all(old.iter().map(|old| runtime.stop(old, grace))).await);
        let stopped = async {
            // A second SIGTERM would end an API server at once.
            let since = Instant::now();
            while has_new_manifest && since.elapsed() < GRACE && self.old(root).await.iter().any(Container::is_running)
            {
                sleep(LOOK).await;
            }
            stop(GRACE).await;
        };
        tokio::select! {
            () = stopped => {}
            () = self.drained(root), if self.component == Some(Component::ApiServer) => stop(Duration::ZERO).await,
        }
        // The kubelet would hold a restart within the same pod back, as after a crash.
        for container in old.iter().filter(|_| !has_new_manifest) {
            let _ = runtime.remove_container(container).await;
        }
    }

    /// The server keeps listening through its shutdown-delay-duration.
    async fn drained(&self, root: &Root) {
        let is_alone = membership::other_voters(root).await.is_some_and(|others| others.is_empty());
        let tls = Tls { trust: Trust::Anyone, identity: None };
        let client = self.manifest.liveness_url().and_then(|url| Client::new(&url, &tls, &Default::default()).ok());
        while let Some(client) = &client
            && client.tcp_probe(LOOK).await.is_ok()
        {
            sleep(LOOK).await;
        }
        sleep(if is_alone { DRAIN_ALONE } else { DRAIN_BESIDE_OTHERS }).await;
    }

    /// Fails as soon as it is seen to crash again and again.
    async fn until_ready(&self, root: &Root) -> Result<(), String> {
        let (started, mut last) = (SystemTime::now(), "it has not started".to_owned());
        let wait = async {
            loop {
                let survey = Survey::take(root).await;
                let is_new = |starts: Vec<&Container>| {
                    let has_settled =
                        |at: SystemTime| self.component.is_some() || at.elapsed().is_ok_and(|age| age > SETTLING);
                    starts.last().is_some_and(|new| {
                        new.is_running() && new.created() >= self.since && has_settled(new.created())
                    })
                };
                if self.starts(&survey).all(is_new) {
                    let Some(component) = self.component else { return Ok(()) };
                    match health::check(root, component).await {
                        Ok(()) => return Ok(()),
                        Err(failure) => last = failure.message,
                    }
                } else if let Some(fault) = survey.fault(&self.path, started).await {
                    return Err(fault);
                }
                sleep(LOOK).await;
            }
        };
        timeout(READY_WITHIN, wait).await.unwrap_or(Err(last))
    }
}

/// For components whose manifests are about to be replaced.
pub async fn stop(root: &Root, components: &[Component], changed: &[&PathBuf]) {
    for pod in components.iter().filter_map(|component| Pod::find(root, component.program(), changed)) {
        pod.stop(root).await;
    }
}

/// `names` are without the prefix.
pub async fn restart(root: &Root, names: &[&str], changed: &[&PathBuf]) -> Result<()> {
    let pods = in_starting_order(root, names, changed);
    stop_all(root, &pods).await?;
    until_all_ready(root, &pods).await
}

/// For a kubelet of a new minor version that has only just come up. It is held back while the pods end in order, and
/// for as long as another voter is down.
pub async fn hand_over(root: &Root) -> Result<()> {
    tracing::info!("restarting the control plane for the new kubelet");
    kubelet_minor::hold(root, 4 * GRACE).await?;
    let pods = in_starting_order(root, &Component::CONTROL_PLANE.map(Component::program), &[]);
    for pod in pods.iter().rev() {
        membership::await_other_voters(root).await;
        pod.stop(root).await;
    }
    kubelet_minor::release(root).await?;
    until_all_ready(root, &pods).await
}

fn in_starting_order(root: &Root, names: &[&str], changed: &[&PathBuf]) -> Vec<Pod> {
    let mut pods: Vec<_> = names.iter().filter_map(|name| Pod::find(root, name, changed)).collect();
    let place = |pod: &Pod| Component::CONTROL_PLANE.iter().position(|component| Some(*component) == pod.component);
    pods.sort_by_key(|pod| place(pod).unwrap_or(usize::MAX));
    pods
}

async fn stop_all(root: &Root, pods: &[Pod]) -> Result<()> {
    for pod in pods.iter().rev() {
        if pod.component == Some(Component::Etcd)
            && let old = pod.old(root).await
            && !old.is_empty()
            && !pod.has_new_manifest(&old)
        {
            membership::check_other_voters(root).await.map_err(|failure| pod.failed(&failure.message))?;
        }
        pod.stop(root).await;
    }
    Ok(())
}

async fn until_all_ready(root: &Root, pods: &[Pod]) -> Result<()> {
    for pod in pods {
        pod.until_ready(root).await.map_err(|why| pod.failed(&why))?;
    }
    Ok(())
}

/// Why a rollback has to leave etcd as it runs, if it has to. `old` is its last manifest, if that has been replaced.
pub async fn why_etcd_stays(root: &Root, old: Option<&[u8]>) -> Option<&'static str> {
    let minor = |pod: Manifest| images::release(pod.image()).map(|[_, minor, _]| minor);
    let old = old.and_then(|bytes| Manifest::parse(&String::from_utf8_lossy(bytes)));
    if old.is_some_and(|old| minor(old) != Manifest::read(root, Component::Etcd).and_then(minor)) {
        // After a reboot or during an election, it may have upgraded its data and not vote at this moment.
        let votes = async {
            while !membership::local_votes(root).await {
                sleep(LOOK).await;
            }
        };
        return timeout(2 * GRACE, votes)
            .await
            .ok()
            .map(|()| "etcd stays upgraded, since it cannot go back a minor version");
    }
    let is_needed = membership::local_votes(root).await && membership::check_other_voters(root).await.is_err();
    is_needed.then_some("etcd stays as it is, since another voter is down")
}

//! `upgrade`: the control plane all at once, then kubeadm's part, then the kubelet.

mod kubelet_files;
mod kubelet_switch;

use std::path::Path;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{decide, held_kubelet, lease, manifests, renew};
use crate::base::failure::{Failure, Reason, Result};
use crate::base::logs;
use crate::checks::upgrade::{self as checks, CONFIG_MAP, UNDER_WAY};
use crate::checks::verify::{Expected, SLOWEST_START};
use crate::config::inputs::Config;
use crate::engine::apply::Wanted;
use crate::engine::context::{Context, Next};
use crate::engine::lifecycle::Lifecycle;
use crate::engine::output::{Exited, run_kubeadm};
use crate::engine::progress::Phase;
use crate::engine::state::{Joined, Milestone};
use crate::engine::verify;
use crate::files::{Files, NewKubelet};
use crate::format::args::Component;
use crate::format::yaml::Node;
use crate::host::fs::{self, Access};
use crate::host::process::Command;
use crate::host::systemd::KUBELET;
use crate::host::{Root, backups, paths, store};
use crate::kubeadm::upgrade::{Upgrade, phases};
use crate::kubeadm::{PATCHES_DIR, Role, Version, images};
use crate::net::kube;
use crate::node::binaries::{self, Staged};
use crate::node::pods::{Manifest, manifest_path};
use crate::node::{health, kubelet, kubelet_minor, patches, runtime};

const ETCD_BACKUP: &str = "etcd-before-upgrade";
/// For control planes that were told at the same moment as a worker.
const HEAD_START: Duration = Duration::from_secs(8);

struct Job<'a> {
    cx: &'a Context<'a>,
    asked: &'a Upgrade,
    config: Config,
    target: Version,
    binaries: Staged,
    upgrades_kubelet: bool,
}

pub async fn round(cx: &Context<'_>, asked: &Upgrade) -> Result<Next> {
    let (root, config) = (cx.root, super::start_deadline(cx));
    held_kubelet::release(root, &config.proxies).await?;
    recover(root).await?;
    let (Lifecycle::Joined(_, role) | Lifecycle::JoinedByHand(role)) = cx.lifecycle() else {
        return Err(
            Failure::config("this machine is not a node that has joined").hint("use `kubeadm-agent join` first")
        );
    };
    cx.progress.publisher.note(|status| (status.node.name, status.node.role) = (kubelet::node_name(root), role));
    cx.progress.enter(Phase::Download);
    let is_installed = async |program| {
        Staged::survey(root, &asked.version, &[program]).await.is_ok_and(|found| found.missing().is_empty())
    };
    let upgrades_kubelet = !asked.keeps_kubelet || is_installed("kubelet").await;
    let programs = &["kubeadm", "kubelet"][..1 + usize::from(upgrades_kubelet)];
    let fetched = binaries::fetch(root, &config.agent.kubernetes, &asked.version, programs, &config.proxies).await;
    let (binaries, target) =
        (fetched.map_err(|obstacle| obstacle.failure)?, asked.version.parse().map_err(Failure::config)?);
    let job = Job { cx, asked, config, target, binaries, upgrades_kubelet };
    if !cx.has_reached(Milestone::Checked) {
        job.check_node().await?;
    }
    cx.progress.enter(Phase::Wait);
    match role {
        Role::Worker => job.worker().await?,
        Role::ControlPlane => lease::holding(cx, &job.config.proxies, job.control_plane()).await?,
    }
    if cx.record().joined.is_none() {
        cx.save_with_marker(|state| (state.node.joined, state.node.role) = (Some(Joined::Adopted), role))?;
    }
    fs::remove_directory(&root.state(store::SCRATCH))?;
    verify::write_sentinel(cx)?;
    let exception = if upgrades_kubelet { "" } else { ", but for its kubelet" };
    verify::answer(cx, &format!("{} has been upgraded to {}{exception}", kubelet::node_name(root), asked.version));
    Ok(Next::Done)
}

/// Ends what a crash has interrupted. A new kubelet that has not started yet waits for this node's turn.
async fn recover(root: &Root) -> Result<()> {
    if kubelet_files::restore(root)? && kubelet_minor::check_restart(root).await.is_ok() {
        kubelet::restart(root, "its files were restored").await;
    }
    let mut files = Files::lock(root).await?;
    files.new_kubelet = NewKubelet::LeaveUnstarted;
    files.recover().await
}

pub async fn stand_down(cx: &Context<'_>) -> Result<()> {
    let (root, config) = (cx.root, cx.read_config());
    let (released, restored) = (held_kubelet::release(root, &config.proxies).await, kubelet_files::restore(root));
    if cx.has_reached(Milestone::IsFirst) {
        announce(root, &config, None).await;
    }
    match released {
        // The control plane is about to restart, so the Lease stays until it runs out.
        Ok(true) => restored.map(drop),
        _ => super::stand_down(cx).await.and(restored).and(released).map(drop),
    }
}

/// Tells workers that are waiting for the control planes. They lose only patience if it fails.
async fn announce(root: &Root, config: &Config, version: Option<&str>) {
    let patch = json!({"metadata": {"annotations": {UNDER_WAY: version}}});
    let _ =
        health::call_as_admin(root, &config.proxies, async |admin| kube::patch(admin, CONFIG_MAP, &patch).await).await;
}

impl Job<'_> {
    /// What can be refused without the cluster's turn.
    async fn check_node(&self) -> Result<()> {
        let (root, proxies) = (self.cx.root, &self.config.proxies);
        let files = Files::read(root)?;
        self.wanted(&files).await?.checked_plan(root, &files).await?.plan.check_conflicts()?;
        let read = async |client: &_, name: &str| {
            let pods = kube::list(client, &format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{name}")).await?;
            Ok((kube::node(client, name).await?, pods))
        };
        let (node, pods) = kubelet::call_api(root, proxies, read).await?;
        let node = node.ok_or_else(|| Failure::new(Reason::NodeDeleted, "this machine's Node has been deleted"))?;
        let is_minor = kubelet_minor::release_in(&node).parse() != Ok(self.target);
        let in_the_way = decide::ordinary_pods(&pods);
        if self.upgrades_kubelet && is_minor && !self.asked.allows_running_pods && !in_the_way.is_empty() {
            let message = format!(
                "the kubelet would get a new minor version while {} pods run here: {}",
                in_the_way.len(),
                in_the_way.join(", ")
            );
            return Err(Failure::new(Reason::NodeNotDrained, message));
        }
        patches::stage_users(root, self.asked.patches.as_ref().map(|directory| root.follow(directory)).as_deref())
    }

    async fn wanted(&self, files: &Files<'_>) -> Result<Wanted> {
        let wanted = Wanted::read(self.cx.root, files, async |_| Ok(Vec::new())).await?;
        Ok(Wanted { version: self.target, ..wanted })
    }

    async fn worker(&self) -> Result<()> {
        let (cx, since) = (self.cx, Instant::now());
        while !cx.has_reached(Milestone::Checked) {
            match checks::worker(cx.root, &self.config.proxies, self.target).await {
                Ok(()) => {
                    self.kubeadm(|phase| phase == "preflight").await?;
                    cx.reach(Milestone::Checked)?;
                }
                Err(failure) if failure.reason == Reason::VersionSkew && since.elapsed() < HEAD_START => {
                    sleep(HEAD_START / 4).await
                }
                Err(failure) => return Err(failure),
            }
        }
        self.finish(Role::Worker).await
    }

    async fn control_plane(&self) -> Result<()> {
        let (cx, root, proxies) = (self.cx, self.cx.root, &self.config.proxies);
        if !cx.has_reached(Milestone::ControlPlaneUpgraded) {
            let configuration = health::call_as_admin(root, proxies, kube::cluster_configuration)
                .await
                .map_err(|obstacle| obstacle.failure)?;
            checks::control_plane(root, proxies, &configuration, self.target, self.asked.is_forced).await?;
            if configuration.get_str("kubernetesVersion") != Some(&self.asked.version) {
                cx.reach(Milestone::IsFirst)?;
                announce(root, &self.config, Some(&self.asked.version)).await;
            }
            if !cx.has_reached(Milestone::Checked) {
                self.kubeadm(|phase| phase == "preflight").await?;
                cx.reach(Milestone::Checked)?;
            }
            if !self.asked.skips("control-plane") {
                self.replace_pods(&configuration).await?;
            }
            cx.reach(Milestone::ControlPlaneUpgraded)?;
        }
        self.await_mirror_pod().await;
        self.finish(Role::ControlPlane).await
    }

    async fn replace_pods(&self, configuration: &Node) -> Result<()> {
        let (root, request) = (self.cx.root, self.cx.state().request.clone());
        self.cx.progress.enter(Phase::Download);
        let mut staged =
            manifests::render(root, &request, &self.binaries.path("kubeadm"), self.asked, configuration).await?;
        let image = |text: &str| Manifest::parse(text).map(|pod| pod.image().to_owned()).unwrap_or_default();
        let (etcd, old_etcd) = (manifest_path(Component::Etcd), Manifest::read(root, Component::Etcd));
        match old_etcd.zip(staged.get(&etcd).map(|new| image(new))) {
            Some((old, new)) if images::release(&new) < images::release(old.image()) => drop(staged.remove(&etcd)),
            Some((old, new)) if new != old.image() => back_up_etcd(root, &old).await?,
            _ => {}
        }
        pull(root, staged.values().map(|text| image(text)).collect()).await?;

        let mut files = Files::lock(root).await?;
        staged.into_iter().for_each(|(path, text)| files.stage(path, text));
        let wanted = self.wanted(&files).await?;
        let mut planned = wanted.checked_plan(root, &files).await?;
        // The kubelet has its turn later. It may already be one that cannot start on its old flags.
        planned.plan.changes.retain(|change| !change.restarts().contains(KUBELET));
        if !self.asked.keeps_certificates && planned.restarts_control_plane() {
            files.plan_certificates(&mut planned.plan, None, |_| true, renew::validity_period(configuration))?;
        }
        planned.plan.check_faults()?;
        drop_removed_flag(root, self.target)?;
        self.cx.progress.enter(Phase::ControlPlane);
        files.apply(&planned.plan).await.map(drop)
    }

    /// kubeadm upgrades the add-ons only once the cluster shows every API server on one image.
    async fn await_mirror_pod(&self) {
        let (root, since) = (self.cx.root, Instant::now());
        let own = (kubelet::node_name(root), self.asked.version.replace('+', "_"));
        let has_other = |servers: Vec<(String, String)>| !servers.contains(&own);
        while !self.asked.skips("addon")
            && !self.cx.has_reached(Milestone::KubeadmDone)
            && since.elapsed() < SLOWEST_START
            && health::call_as_admin(root, &self.config.proxies, checks::api_servers).await.map_or(true, has_other)
        {
            sleep(Duration::from_millis(500)).await;
        }
    }

    /// Runs those of kubeadm's phases for which `runs` holds, and that the caller has not skipped.
    async fn kubeadm(&self, runs: impl Fn(&str) -> bool) -> Result<()> {
        let (cx, program) = (self.cx, self.binaries.path("kubeadm"));
        let is_first = cx.has_reached(Milestone::IsFirst);
        let help = Command::new(&program, ["upgrade", if is_first { "apply" } else { "node" }, "--help"]);
        let phases = phases(&help.output(Duration::from_secs(60)).await?);
        // Before 1.32, `upgrade apply` has no phases, and runs whole at the end.
        let is_whole = phases.is_empty() && runs("kubelet-config");
        if !is_whole && !phases.iter().any(|phase| runs(phase) && !self.asked.skips(phase)) {
            return Ok(());
        }
        let arguments = self.asked.arguments(is_first, &phases, runs, &cx.root.at(PATCHES_DIR).to_string_lossy());
        match run_kubeadm(cx, &program, arguments, |phase, _| cx.progress.enter(phase)).await? {
            Exited::Well => Ok(()),
            Exited::Killed(failure) | Exited::Failed(failure) => Err(failure),
        }
    }

    async fn finish(&self, role: Role) -> Result<()> {
        let (cx, root) = (self.cx, self.cx.root);
        let mut files = Files::lock(root).await?;
        if !cx.has_reached(Milestone::KubeadmDone) {
            patches::install_staged(root)?;
            kubelet_files::keep(root)?;
            self.kubeadm(|phase| !["preflight", "control-plane"].contains(&phase)).await?;
            kubelet_files::commit(root)?;
            cx.reach(Milestone::KubeadmDone)?;
        }
        cx.progress.enter(Phase::Kubelet);
        self.switch_kubelet(role, &mut files).await?;
        cx.progress.enter(Phase::Verify);
        let expected = Expected::of_joined(&self.config, &cx.state().request, role);
        crate::checks::verify::check_sandbox(root, &expected).await?;
        while kubelet_minor::release_in(&verify::until_verified(cx, &expected, None).await) != self.asked.version
            && self.upgrades_kubelet
        {
            cx.progress.keep_for_the_end(Failure::new(
                Reason::KubeletUnhealthy,
                "the Node does not show the kubelet's new version",
            ));
            sleep(Duration::from_millis(250)).await;
        }
        Ok(())
    }
}

/// A copy of the live files, as kubeadm makes one.
async fn back_up_etcd(root: &Root, pod: &Manifest) -> Result<()> {
    let (data, backup) = (
        root.follow(Path::new(pod.flag("data-dir").unwrap_or("/var/lib/etcd")).join("member")),
        root.state(ETCD_BACKUP),
    );
    let partial = root.state(store::SCRATCH).join(ETCD_BACKUP);
    fs::remove_directory(&partial)?;
    let words = ["-a".as_ref(), "--".as_ref(), data.as_os_str(), partial.as_os_str()];
    if let Err(failure) = Command::new("cp", words).output(Duration::from_secs(600)).await {
        // It may have filled the disk that etcd runs on.
        return fs::remove_directory(&partial).and(Err(failure));
    }
    fs::sync_all(fs::list_deep(&partial)?.into_iter().map(|name| partial.join(name)))?;
    fs::remove_directory(&backup)?;
    fs::rename(&partial, &backup)
}

async fn pull(root: &Root, images: Vec<String>) -> Result<()> {
    let runtime = runtime::of_kubelet(root).await?;
    let present = runtime.image_names().await.unwrap_or_default();
    let pull = async |image: &String| {
        let failed =
            |error: crate::net::http::Error| format!("cannot pull {image}: {}", logs::decisive_part(&error.detail));
        runtime.pull(image).await.map_err(|error| Failure::new(Reason::ImagePullFailed, failed(error)))
    };
    try_join_all(images.iter().filter(|image| !present.contains(image)).map(pull)).await.map(drop)
}

/// kubeadm takes it out only at its end, and a power cut before that would leave a new kubelet unable to start.
fn drop_removed_flag(root: &Root, target: Version) -> Result<()> {
    let path = root.follow(paths::KUBELET_FLAGS);
    let text = fs::peek(&path).unwrap_or_default();
    match text.split([' ', '"']).find(|word| word.starts_with("--pod-infra-container-image=")) {
        Some(word) if target >= Version(35) => {
            backups::keep(root, paths::KUBELET_FLAGS.as_ref())?;
            fs::write(&path, text.replace(word, ""), Access::PUBLIC)
        }
        _ => Ok(()),
    }
}

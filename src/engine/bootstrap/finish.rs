//! The two ends of a join or an init.

use std::time::Duration;

use serde_json::json;
use tokio::time::{sleep, timeout};

use super::registration::Registered;
use super::{etcd, hooks, prepare};
use crate::base::failure::{Failure, Reason, Result};
use crate::checks::job::Job;
use crate::checks::verify::Expected;
use crate::engine::context::Context;
use crate::engine::progress::Phase;
use crate::engine::state::Joined;
use crate::engine::verify;
use crate::files::{Files, Stage};
use crate::host::{fs, paths};
use crate::kubeadm::{Action, Cluster};
use crate::net::kube;
use crate::node::copies::Copies;
use crate::node::{kubelet, leftovers};

/// How long kubeadm's work may take to show, before kubeadm is run again.
const SETTLING: Duration = Duration::from_secs(120);
/// The cluster need not be asked again for a Node that it sent this recently.
const FRESH: Duration = Duration::from_secs(2);
const CRI_SOCKET_ANNOTATION: &str = "kubeadm.alpha.kubernetes.io/cri-socket";

pub async fn verify(cx: &Context<'_>, job: &Job, registered: &Registered, socket: &str) -> Result<()> {
    cx.progress.enter(Phase::Verify);
    let expected = Expected { has_joined: false, ..Expected::new(&job.intent, job.intent.role, &job.config.proxies) };
    let verified = async {
        let (node, seen_at) = loop {
            match registered.take() {
                Some(seen) => break seen,
                None => sleep(Duration::from_millis(5)).await,
            }
        };
        verify::until_verified(cx, &expected, (seen_at.elapsed() < FRESH && !expected.needs_label).then_some(node))
            .await
    };
    let Ok(node) = timeout(SETTLING, verified).await else {
        let unexplained = || Failure::new(Reason::KubeadmFailed, "kubeadm has ended, and its work does not show");
        let cause = cx.progress.last_cause().unwrap_or_else(unexplained);
        // An API outage undoes none of kubeadm's work.
        if cause.reason != Reason::ApiUnreachable {
            cx.save(|state| state.node.kubeadm_succeeded = false)?;
        }
        return Err(cause);
    };
    // Skipping kubelet-start can skip this tail of it.
    if cx.record().skipped_kubelet_start
        && job.kubeadm.version.annotates_cri_socket()
        && node["metadata"]["annotations"].get(CRI_SOCKET_ANNOTATION).is_none()
    {
        let patch = json!({"metadata": {"annotations": {CRI_SOCKET_ANNOTATION: socket}}});
        let annotate = async |client: &_, name: &_| kube::patch(client, &kube::node_path(name), &patch).await;
        kubelet::call_api(cx.root, &job.config.proxies, annotate).await?;
    }
    Ok(())
}

pub async fn finish(cx: &Context<'_>, job: &Job) -> Result<()> {
    cx.progress.clear_causes();
    let baseline = cx.record().baseline.unwrap_or_default();
    if baseline.is_ours(paths::BOOTSTRAP_CONF) {
        fs::remove(&cx.root.at(paths::BOOTSTRAP_CONF))?;
    }
    leftovers::make_durable(cx.root, &baseline.pki)?;
    manage_kubelet(cx, job).await?;
    hooks::run(cx, job, Phase::AfterHooks).await?;
    verify::succeed(cx, Joined::ByAgent, job.intent.role, &job.config).await
}

/// Takes the kubelet's settings under management.
async fn manage_kubelet(cx: &Context<'_>, job: &Job) -> Result<()> {
    let mut files = Files::lock(cx.root).await?;
    let mut cluster = Cluster::default();
    if job.intent.action == Action::Join && (job.rendered.needs_cluster || !job.rendered.kubelet_patches.is_empty()) {
        let read = async |client: &_, _: &_| kube::kubelet_configuration(client).await;
        cluster.kubelet = kubelet::call_api(cx.root, &job.config.proxies, read).await?;
    }
    let rendered = job.render_for(&cluster)?;
    files.claim(&rendered, &job.rendered, &job.config.agent, &cluster.kubelet)?;
    if cx.record().kubelet_settings_digest != job.kubelet_settings_digest() {
        kubelet::restart(cx.root, "its settings have changed since it started").await;
        kubelet::wait_for(cx.root, kubelet::check_stays_up, Duration::from_secs(60)).await?;
    }
    // Other files were applied before kubeadm, and a hook may have changed them since.
    let mut plan = files.plan(&job.config, Stage::Joining(&rendered))?;
    plan.changes.retain(|change| paths::is_kubelet_setting(&change.path));
    prepare::apply_plan(cx, &mut files, &plan).await
}

pub async fn stand_down(cx: &Context<'_>) -> Result<()> {
    let record = cx.record();
    let mut result = Ok(());
    if let Some(baseline) = record.baseline.filter(|_| record.joined.is_none()) {
        Copies::load(cx.root)?.restore_bootstrap(cx.root)?;
        result = etcd::stand_down(cx, &baseline).await;
        leftovers::make_durable(cx.root, &baseline.pki)?;
    }
    result.and(Copies::release(cx.root))
}

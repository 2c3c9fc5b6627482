//! A join on a node that has joined. It verifies, and with a valid token it repairs what the node has lost.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::base::failure::{Failure, Reason, Result};
use crate::checks::discovery::Probe;
use crate::checks::identity;
use crate::checks::job::Job;
use crate::checks::verify::{self as check, Expected};
use crate::config::request::Request;
use crate::engine::context::{Context, Next};
use crate::engine::lifecycle::Lifecycle;
use crate::engine::progress::Source;
use crate::engine::verify;
use crate::host::fs::{self, Access};
use crate::host::{Root, backups, paths};
use crate::kubeadm::{Action, CONTROL_PLANE_ROLE, Role};
use crate::net::kube::{self, Kubeconfig};
use crate::net::obstacle::Obstacle;
use crate::net::pki;
use crate::node::labels::{Changes, Registration};
use crate::node::{certificates, health, kubelet, kubelet_minor};

const LOOK: Duration = Duration::from_secs(1);

pub async fn round(cx: &Context<'_>, asked: &Request) -> Result<Next> {
    tokio::select! {
        biased;
        next = verify::again(cx, asked) => next,
        failed = repair(cx, asked) => match failed? {},
    }
}

/// The token must not outlive the request.
pub fn stand_down(cx: &Context) -> Result<()> {
    fs::remove(&cx.root.at(paths::BOOTSTRAP_CONF))
}

/// Ends only if a repair fails.
async fn repair(cx: &Context<'_>, asked: &Request) -> Result<Infallible> {
    // A healthy node is verified before this has asked anything.
    sleep(LOOK).await;
    let (root, job) = (cx.root, &Job::of(cx.root, asked.clone()).await?);
    let mut probe = Probe::new(root, job);
    probe.needs_certificates = false;
    loop {
        let Lifecycle::Joined(_, role) = cx.lifecycle() else { return std::future::pending().await };
        let (proxies, probed_at) = (&job.config.proxies, Instant::now());
        let node = check::own_node(root, proxies, true).await;
        let needs_label = Expected::new(&job.intent, role, proxies).needs_label;
        let lost = match &node {
            Ok(node) if needs_label && node["metadata"]["labels"].get(CONTROL_PLANE_ROLE).is_none() => None,
            Err(Obstacle { failure, .. })
                if matches!(failure.reason, Reason::NodeDeleted | Reason::KubeletCertificateUnusable) =>
            {
                Some(failure)
            }
            Ok(_) | Err(_) => {
                sleep(2 * LOOK).await;
                continue;
            }
        };
        let credentials = match credentials(root, job, &mut probe).await {
            Ok(credentials) => credentials,
            Err(mut obstacle) => {
                if let Some(lost) = lost {
                    let message =
                        format!("{}, and this join cannot repair that: {}", lost.message, obstacle.failure.message);
                    obstacle.failure = Failure::new(lost.reason, message).hint(obstacle.failure.hint);
                }
                cx.pause(Source::Cluster, obstacle, probed_at).await;
                continue;
            }
        };
        cx.progress.set_cause(Source::Cluster, None);
        if lost.is_some() {
            kubelet_minor::check_restart(root).await?;
        }
        match (lost.map(|lost| lost.reason), node) {
            (_, Ok(node)) => mark_control_plane(root, job, &node).await?,
            (Some(Reason::NodeDeleted), _) => kubelet::restart(root, "its Node is to be registered again").await,
            _ => {
                bootstrap_kubelet(root, &credentials).await?;
                await_certificate(root).await?;
            }
        }
        sleep(if role == Role::Worker { 5 * LOOK } else { 2 * LOOK }).await;
    }
}

/// What a kubelet can get a certificate with, once the cluster has accepted the request's token.
async fn credentials(root: &Root, job: &Job, probe: &mut Probe<'_>) -> Result<Kubeconfig, Obstacle> {
    let no_token = || {
        Failure::new(Reason::TokenNotAccepted, "it has no token").hint("run `kubeadm-agent join` with a valid token")
    };
    let ca = certificates::pair(root, &certificates::directory(root), "ca").unwrap_or_default();
    if job.intent.action == Action::Init {
        let identity =
            pki::passing_identity(&ca, &ca, &format!("system:node:{}", job.intent.node_name), "system:nodes");
        let admin = Kubeconfig::load(root, paths::ADMIN_CONF).ok_or_else(no_token)?;
        return Ok(admin.with_credentials(None, Some(identity.ok_or_else(no_token)?)));
    }
    if job.request.is_scrubbed {
        return Err(no_token().into());
    }
    let mut found = probe.run(Duration::from_secs(3)).await?.kubeconfig.ok_or_else(no_token)?;
    if pki::has_certificate(&ca) && !pki::is_pinned(&ca, &pki::pins(found.ca.as_deref().unwrap_or_default())) {
        return Err(identity::elsewhere("this machine's CA is another cluster's").into());
    }
    // A control plane's kubelet may have been given its own API server.
    found.server = Kubeconfig::load(root, paths::KUBELET_CONF).map_or(found.server, |own| own.server);
    Ok(found)
}

/// Has the kubelet ask for a new certificate, as at its first start. It writes kubelet.conf again by itself.
pub async fn bootstrap_kubelet(root: &Root, credentials: &Kubeconfig) -> Result<()> {
    fs::write(&root.at(paths::BOOTSTRAP_CONF), credentials.text(), Access::PRIVATE)?;
    for path in [paths::KUBELET_CERT, paths::KUBELET_CONF].map(Path::new) {
        backups::keep(root, path)?;
        fs::remove(&root.at(path))?;
    }
    kubelet::restart(root, "it needs a new certificate").await;
    Ok(())
}

pub async fn await_certificate(root: &Root) -> Result<()> {
    let since = Instant::now();
    while kubelet::credentials(root).is_none() {
        if since.elapsed() > check::SLOWEST_START {
            kubelet::restart(root, "it has not been given its certificate").await;
            return Err(Failure::new(Reason::KubeletUnhealthy, "the kubelet has not been given a new certificate")
                .hint(
                    "check `kubectl get csr`, and that kube-controller-manager runs and approves node certificates",
                ));
        }
        sleep(Duration::from_millis(20)).await;
    }
    fs::sync_all([paths::KUBELET_CERT, paths::KUBELET_CONF].map(|path| root.follow(path)))?;
    fs::remove(&root.at(paths::BOOTSTRAP_CONF))
}

/// Does what kubeadm's mark-control-plane did, in one patch.
async fn mark_control_plane(root: &Root, job: &Job, node: &serde_json::Value) -> Result<()> {
    let taints = job.rendered.taints().unwrap_or_else(|| format!("{CONTROL_PLANE_ROLE}:NoSchedule"));
    let taints = taints.split(',').filter(|taint| !taint.is_empty()).map(str::to_owned).collect();
    let changes =
        Changes::new(node, &Registration::default(), &Registration { taints, ..Registration::default() }, false);
    let mut patch = changes.taint_patch(node);
    patch["metadata"]["labels"] =
        json!({CONTROL_PLANE_ROLE: "", "node.kubernetes.io/exclude-from-external-load-balancers": ""});
    let path = kube::node_path(&kubelet::node_name(root));
    let patched =
        health::call_as_admin(root, &job.config.proxies, async |client| kube::patch(client, &path, &patch).await);
    patched.await.map_err(|obstacle| obstacle.failure)
}

//! One control plane at a time.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::decide::{self, NoApi};
use crate::base::failure::{Failure, Reason, Result};
use crate::engine::context::Context;
use crate::engine::progress::Source;
use crate::host::{Root, paths};
use crate::net::http::{self, Client, Fault};
use crate::net::kube;
use crate::net::obstacle::Obstacle;
use crate::net::proxy::Proxies;
use crate::node::{certificates, health, kubelet, membership};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const NAME: &str = "kubeadm-agent-control-plane";
/// Long enough for its holder to reboot.
const LASTS: Duration = Duration::from_secs(300);
const RENEWED_EVERY: Duration = Duration::from_secs(20);
const ASKED_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Claim {
    Turn,
    /// The control plane restarts after this, whether or not a run is there to wait for it.
    KubeletStart,
    Done,
}

/// Writes the claim into the Lease unless another node than `own` holds it. Gives that node.
async fn write(client: &Client, own: &str, claim: Claim) -> Result<Option<String>, http::Error> {
    let (path, now) = (format!("{LEASES}/{NAME}"), Timestamp::now());
    let lease = kube::if_found(client.get_json(&path).await)?;
    if let Some(other) = lease.as_ref().and_then(|lease| decide::holder(lease, now)).filter(|other| *other != own) {
        return Ok(Some(other.to_owned()));
    }
    let exists = lease.is_some();
    let mut lease =
        lease.unwrap_or(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": NAME}}));
    let (holder, lasts) = match claim {
        Claim::Done => decide::rest_of_restart(&lease, now).map_or(("", LASTS), |rest| (own, rest)),
        Claim::Turn | Claim::KubeletStart => (own, LASTS),
    };
    lease["spec"] =
        json!({"holderIdentity": holder, "leaseDurationSeconds": lasts.as_secs(), "renewTime": format!("{now:.6}")});
    if claim == Claim::KubeletStart {
        lease["metadata"]["annotations"][decide::KUBELET_STARTED] = now.to_string().into();
    }
    let written = if exists {
        kube::replace(client, &path, &lease).await
    } else if holder.is_empty() {
        Ok(())
    } else {
        client.send(client.request(reqwest::Method::POST, LEASES).json(&lease)).await.map(drop)
    };
    match written {
        Err(error) if error.fault == Fault::Status(409) => Ok(Some("another control plane".to_owned())),
        other => other.map(|()| None),
    }
}

async fn claim(root: &Root, proxies: &Proxies, claim: Claim) -> Result<Option<String>, Obstacle> {
    let own = kubelet::node_name(root);
    health::call_as_admin(root, proxies, async |client| write(client, &own, claim).await).await
}

fn held_by(other: &str) -> Failure {
    Failure::new(Reason::AwaitingTurn, format!("{other} is changing its control plane, and holds the Lease {NAME}"))
}

/// Fails only if another node is known to hold it.
pub async fn take_for_kubelet(root: &Root, proxies: &Proxies) -> Result<()> {
    claim(root, proxies, Claim::KubeletStart).await.ok().flatten().map_or(Ok(()), |other| Err(held_by(&other)))
}

async fn acquire(cx: &Context<'_>, proxies: &Proxies) {
    let mut answered = Instant::now();
    loop {
        let asked = Instant::now();
        match claim(cx.root, proxies, Claim::Turn).await {
            Ok(None) => break,
            Ok(Some(other)) => {
                answered = Instant::now();
                cx.progress.set_cause(Source::Cluster, Some(held_by(&other)));
                sleep(ASKED_EVERY).await;
            }
            Err(obstacle) => {
                let others = membership::other_voters(cx.root).await;
                let now = NoApi {
                    since: answered.elapsed(),
                    is_only_member: others.as_ref().is_some_and(Vec::is_empty),
                    has_expired_certificates: (certificates::all(cx.root).iter())
                        .any(|certificate| certificate.is_leaf && certificate.validity.end < Timestamp::now()),
                    lacks_quorum: others.is_some() && !membership::local_votes(cx.root).await,
                };
                if decide::goes_on_without_lease(now) {
                    break;
                }
                cx.pause(Source::Cluster, obstacle, asked).await;
            }
        }
    }
    cx.progress.set_cause(Source::Cluster, None);
}

/// Does the work in this node's turn. A crash keeps the Lease for the run's resumption.
pub async fn holding<T>(cx: &Context<'_>, proxies: &Proxies, work: impl Future<Output = Result<T>>) -> Result<T> {
    acquire(cx, proxies).await;
    let renew = async {
        loop {
            sleep(RENEWED_EVERY).await;
            // Our own API server is down for a part of the work.
            let _ = claim(cx.root, proxies, Claim::Turn).await;
        }
    };
    let result = tokio::select! {
        result = work => result,
        never = renew => never,
    };
    release(cx.root, proxies).await;
    result
}

/// If it cannot be released, it runs out.
pub async fn release(root: &Root, proxies: &Proxies) {
    if root.at(paths::ADMIN_CONF).exists() {
        let _ = timeout(http::REQUEST_LIMIT, claim(root, proxies, Claim::Done)).await;
    }
}

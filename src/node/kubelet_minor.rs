//! A kubelet of another minor version knows each static pod by another hash. Within seconds of its start it kills the
//! running ones, all at once and with 2 s of grace. On a control plane, starting it is therefore an upgrade.

use std::path::Path;
use std::time::Duration;

use serde_json::Value as Json;

use super::pods::Survey;
use super::{binaries, health, kubelet, membership};
use crate::base::failure::{Failure, Reason, Result};
use crate::host::Root;
use crate::host::systemd::{KUBELET, Systemd};
use crate::kubeadm::Version;
use crate::net::kube;
use crate::net::proxy::Proxies;

pub fn release_in(node: &Json) -> &str {
    node["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap_or_default()
}

/// Of the kubelet that has made a control plane's pods: the one that is up, or else the last that told the cluster.
pub async fn in_charge(root: &Root) -> Option<Version> {
    let running = async {
        kubelet::check_stays_up(root).await.ok()?;
        // This still runs a file that a package manager has replaced.
        let program = Path::new("/proc").join(Systemd::of(root)?.unit(KUBELET).await.ok()?.main_pid).join("exe");
        program.read_link().ok().filter(|file| file.to_string_lossy().contains("/kubelet"))?;
        binaries::release_of("kubelet", &program).await.ok()?.parse().ok()
    };
    match running.await {
        Some(version) => Some(version),
        None => {
            let read = async |admin: &_| kube::node(admin, &kubelet::node_name(root)).await;
            let node = health::call_as_admin(root, &Proxies::default(), read).await.ok()??;
            release_in(&node).parse().ok()
        }
    }
}

/// Fails if a restart of the kubelet would restart the control plane.
pub async fn check_restart(root: &Root) -> Result<()> {
    if Systemd::of(root).is_none() {
        return Ok(());
    }
    check_not_held(root).await?;
    if !Survey::take(root).await.has_control_plane() {
        return Ok(());
    }
    let program = root.follow(binaries::place(root, "kubelet").await);
    match tokio::join!(binaries::release_of("kubelet", &program), in_charge(root)) {
        (Ok(installed), Some(old)) if installed.parse().is_ok_and(|new: Version| new != old) => Err(Failure::new(
            Reason::VersionSkew,
            format!("the installed kubelet is {installed}, and would restart the control plane that {old} has started"),
        )
        .hint(format!("run `kubeadm-agent upgrade {installed}` first, or restart the kubelet yourself"))),
        // There is no telling, so it may.
        (_, None) => membership::check_other_voters(root).await,
        _ => Ok(()),
    }
}

pub async fn is_held(root: &Root) -> Result<bool> {
    let Some(systemd) = Systemd::of(root) else { return Ok(false) };
    systemd.is_held(KUBELET).await
}

pub async fn check_not_held(root: &Root) -> Result<()> {
    if !is_held(root).await? {
        return Ok(());
    }
    check_voters(root).await?;
    let held = "an upgrade has left the new kubelet stopped, and it starts only in this node's turn";
    Err(Failure::new(Reason::AwaitingTurn, held).hint("wait for that, or run the upgrade again"))
}

/// For a kubelet that is being held back. Fails if its start would restart etcd while another voter is down.
pub async fn check_voters(root: &Root) -> Result<()> {
    membership::check_other_voters(root).await.map_err(|failure| Failure {
        message: format!("{}; the new kubelet, which would restart it, stays stopped until then", failure.message),
        ..failure
    })
}

/// Keeps the kubelet stopped. Should nothing release it within `limit`, it starts in this node's next turn.
pub async fn hold(root: &Root, limit: Duration) -> Result<()> {
    let Some(systemd) = Systemd::of(root) else { return Ok(()) };
    systemd.hold(KUBELET, limit, &[&crate::host::process::own_path()?.to_string_lossy(), "await-turn"]).await
}

/// Does nothing if it is not being held.
pub async fn release(root: &Root) -> Result<()> {
    let Some(systemd) = Systemd::of(root) else { return Ok(()) };
    systemd.release(KUBELET).await
}

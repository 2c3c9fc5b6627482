//! A kubelet of another minor version knows each static pod by another hash. Within seconds of its start it kills the
//! running ones, all at once and with 2 s of grace. On a control plane, starting it is therefore an upgrade.

use std::path::Path;
use std::time::Duration;

use serde_json::Value as Json;

use super::pods::Survey;
use super::{binaries, health, kubelet, membership};
use crate::base::failure::{Failure, Reason, Result};
use crate::format::args::Component;
use crate::host::Root;
use crate::host::systemd::{KUBELET, Systemd};
use crate::kubeadm::Version;
use crate::net::kube;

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
            let node = kube::node(&health::local_admin(root).ok()?, &kubelet::node_name(root)).await.ok()??;
            release_in(&node).parse().ok()
        }
    }
}

/// Fails if a restart of the kubelet would restart the control plane.
pub async fn check_restart(root: &Root) -> Result<()> {
    if Systemd::of(root).is_none() {
        return Ok(());
    }
    check_release(root).await?;
    let pods = Survey::take(root).await;
    let runs = |component: Component| {
        pods.starts(component.program(), component.program()).iter().any(|start| start.is_running())
    };
    if !Component::CONTROL_PLANE.into_iter().any(runs) {
        return Ok(());
    }
    let program = root.follow(binaries::place(root, "kubelet").await);
    match tokio::join!(binaries::release_of("kubelet", &program), in_charge(root)) {
        (Ok(installed), Some(old)) if installed.parse().is_ok_and(|new: Version| new != old) => Err(Failure::new(
            Reason::VersionSkew,
            format!("the installed kubelet is {installed}, and would restart the control plane that {old} has started"),
        )
        .hint(format!("run `kubeadm-agent upgrade {installed}` first, or restart the kubelet yourself"))),
        _ => Ok(()),
    }
}

/// Fails if the kubelet is being held back, and its start would restart etcd while another voter is down.
pub async fn check_release(root: &Root) -> Result<()> {
    let Some(systemd) = Systemd::of(root) else { return Ok(()) };
    if !systemd.is_held(KUBELET).await? {
        return Ok(());
    }
    membership::check_other_voters(root).await.map_err(|failure| Failure {
        message: format!("{}; the new kubelet, which would restart it, stays stopped until then", failure.message),
        ..failure
    })
}

/// Keeps the kubelet stopped. Should nothing release it within `limit`, it starts once no other voter is down.
pub async fn hold(root: &Root, limit: Duration) -> Result<()> {
    let Some(systemd) = Systemd::of(root) else { return Ok(()) };
    systemd.hold(KUBELET, limit, &[&crate::host::process::own_path()?.to_string_lossy(), "await-voters"]).await
}

/// Does nothing if it is not being held.
pub async fn release(root: &Root) -> Result<()> {
    let Some(systemd) = Systemd::of(root) else { return Ok(()) };
    systemd.release(KUBELET).await
}

//! Whether the container runtime answers, and whether it can start a pod.

use std::time::Duration;

use tokio::time::sleep;

use super::kubelet;
use crate::base::failure::{Failure, Reason, Result};
use crate::base::logs;
use crate::host::Root;
use crate::kubeadm::Role;
use crate::net::cri::{self, Runtime, USUAL_SOCKETS};

/// A worker does not wait longer for a registry.
const SLOW_PULL: Duration = Duration::from_secs(10);
/// How containerd, CRI-O and cri-dockerd say that they could not get the sandbox image.
const PULL_ERRORS: [&str; 6] = [
    "failed to pull",
    "failed pulling",
    "pinging container registry",
    "initializing source",
    "reading manifest",
    "copying system image",
];

/// Whether the agent knows where a runtime should answer: at a configured socket, or as one of the usual ones.
pub fn is_expected(root: &Root, configured: Option<&str>) -> bool {
    let directories = ["/usr/bin", "/usr/local/bin", "/opt/bin"].iter();
    let programs = directories
        .flat_map(|directory| ["containerd", "crio", "cri-dockerd"].map(|name| format!("{directory}/{name}")));
    configured.is_some() || programs.chain(USUAL_SOCKETS.map(str::to_owned)).any(|path| root.follow(path).exists())
}

/// Without a configured socket, any of the usual ones that answers will do, as it does for kubeadm.
pub async fn connect(root: &Root, configured: Option<&str>) -> Result<Runtime> {
    let mut sockets: Vec<_> = match configured {
        Some(address) => vec![address.trim_start_matches("unix://")],
        None => USUAL_SOCKETS.into_iter().filter(|socket| root.follow(socket).exists()).collect(),
    };
    let first = if sockets.is_empty() { USUAL_SOCKETS[0] } else { sockets.remove(0) };
    let error = match Runtime::connect(root, first).await {
        Ok(runtime) => return Ok(runtime),
        Err(error) => error,
    };
    for socket in sockets {
        if let Ok(runtime) = Runtime::connect(root, socket).await {
            return Ok(runtime);
        }
    }
    let unavailable = |why: &str| {
        Failure::new(Reason::ContainerRuntimeUnavailable, format!("the container runtime at {first} {why}"))
    };
    if !cri::lacks_cri(&error) {
        return Err(unavailable(&format!("does not answer: {}", error.detail)));
    }
    Err(unavailable("runs, but does not serve CRI v1").hint(
        "take \"cri\" out of disabled_plugins in containerd's config.toml, or see in its log why the plugin failed",
    ))
}

/// The one that the kubelet's settings name.
pub async fn of_kubelet(root: &Root) -> Result<Runtime> {
    connect(root, kubelet::Settings::read(root).runtime_endpoint()).await
}

/// Starts and removes a pod sandbox. Gives a warning if a worker cannot pull the sandbox image yet.
pub async fn check_sandbox(root: &Root, configured: Option<&str>, role: Role) -> Result<Option<String>> {
    let runtime = connect(root, configured).await?;
    // The kubelet removes a sandbox that it does not know, so it may be quicker than we are.
    let remove = async |sandbox| {
        if let Err(error) = runtime.remove(&sandbox).await {
            tracing::debug!("cannot remove the probe's sandbox: {}", crate::base::failure::presentable(&error.detail));
        }
    };
    for leftover in runtime.probes().await.unwrap_or_default() {
        remove(leftover).await;
    }
    let is_pulling = async {
        sleep(SLOW_PULL).await;
        role == Role::Worker
            && runtime.image_names().await.is_ok_and(|names| !names.iter().any(|name| name.contains("pause")))
    };
    let uid = format!("kubeadm-agent-{:x}", crate::net::pace::random_seed());
    let why = tokio::select! {
        started = runtime.start_probe(uid) => match started {
            Ok(sandbox) => {
                remove(sandbox).await;
                return Ok(None);
            }
            Err(error) => error.detail,
        },
        true = is_pulling => return Ok(Some("the sandbox image is still being pulled, so no pod has started yet".to_owned())),
    };
    let (is_pull, image) =
        (PULL_ERRORS.iter().any(|words| why.contains(words)), why.split('"').nth(1).unwrap_or_default());
    let quote = logs::decisive_part(&why);
    let no_image = format!("no pod can start, since the sandbox image {image} cannot be pulled: {quote}");
    let refused = Failure::new(Reason::PodSandboxFailed, format!("the container runtime cannot start a pod: {quote}"));
    match (is_pull, role) {
        (true, Role::Worker) => Ok(Some(no_image)),
        (true, Role::ControlPlane) => Err(Failure::new(Reason::ImagePullFailed, no_image)
            .hint("set the sandbox image in the runtime's config to one that it has or can pull")),
        (false, _) if why.contains("runtime name") || why.contains("Runtime.Name") => Err(refused
            .hint("give the runtime's table in containerd's config.toml runtime_type = \"io.containerd.runc.v2\"")),
        (false, _) => Err(refused),
    }
}

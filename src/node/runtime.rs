//! Whether the container runtime answers.

use crate::failure::{Failure, Reason, Result};
use crate::host::Root;
use crate::net::cri::{self, Fault, USUAL_SOCKETS};

/// Whether one of the usual runtimes is on this machine, running or not.
pub fn is_usual_installed(root: &Root) -> bool {
    let folders = ["/usr/bin", "/usr/local/bin", "/opt/bin"];
    let programs =
        folders.iter().flat_map(|folder| ["containerd", "crio", "cri-dockerd"].map(|name| format!("{folder}/{name}")));
    programs.chain(USUAL_SOCKETS.map(str::to_owned)).any(|path| root.follow(path).exists())
}

/// Gives the socket's address. Without a configured one, any of the usual sockets will do, as it does for kubeadm.
pub async fn check(root: &Root, configured: Option<&str>) -> Result<String> {
    let usual = || USUAL_SOCKETS.into_iter().find(|socket| root.follow(socket).exists()).unwrap_or(USUAL_SOCKETS[0]);
    let socket = configured.map_or_else(usual, |address| address.trim_start_matches("unix://"));
    let unavailable = |why: &str| {
        Failure::new(Reason::ContainerRuntimeUnavailable, format!("the container runtime at {socket} {why}"))
    };
    match cri::check(&root.follow(socket)).await {
        Ok(()) => Ok(format!("unix://{socket}")),
        Err(Fault::Down(why)) => Err(unavailable(&format!("does not answer: {why}"))),
        Err(Fault::NoCri) => Err(unavailable("runs, but does not serve CRI v1").hint(
            "take \"cri\" out of disabled_plugins in containerd's config.toml, or see in its log why the plugin failed",
        )),
    }
}

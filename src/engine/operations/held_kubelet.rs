//! A hand-over that was broken off has left the new kubelet stopped. Its start restarts etcd, so it needs a turn.

use std::time::Duration;

use tokio::time::sleep;

use super::lease;
use crate::base::failure::Result;
use crate::config::inputs::{self, Config};
use crate::host::Root;
use crate::kubeadm::Action;
use crate::net::proxy::Proxies;
use crate::node::kubelet_minor;

/// The Lease is left to run out, or to the run that goes on.
async fn check_turn(root: &Root, proxies: &Proxies) -> Result<()> {
    kubelet_minor::check_voters(root).await?;
    lease::take_for_kubelet(root, proxies).await
}

/// Starts it, or fails if it has to stay stopped. Says whether it was held.
pub async fn release(root: &Root, proxies: &Proxies) -> Result<bool> {
    if !kubelet_minor::is_held(root).await? {
        return Ok(false);
    }
    check_turn(root, proxies).await?;
    kubelet_minor::release(root).await.map(|()| true)
}

/// For when no run is left to release it.
pub async fn await_turn(root: &Root) -> Result<()> {
    let proxies = Config::read(root, &inputs::new_request(root, Action::Join)).proxies;
    while check_turn(root, &proxies).await.is_err() {
        sleep(Duration::from_secs(2)).await;
    }
    Ok(())
}

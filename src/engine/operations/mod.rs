//! What is asked of a node after it has joined.

pub mod apply;
mod decide;
pub mod held_kubelet;
mod lease;
pub mod leave;
mod manifests;
pub mod rejoin;
pub mod renew;
pub mod upgrade;

use super::context::Context;
use super::progress::Phase;
use crate::base::failure::Result;
use crate::config::inputs::Config;
use crate::files::Files;
use crate::node::kubelet_minor;

fn start_deadline(cx: &Context) -> Config {
    // After a reboot there is no status until this.
    cx.progress.enter(Phase::Prepare);
    let config = cx.read_config();
    cx.deadline.set(config.settings.retry.deadline.0);
    config
}

/// Also ends an apply that a crash has interrupted: the API may be down until then.
async fn begin(cx: &Context<'_>) -> Result<Config> {
    let config = start_deadline(cx);
    // The kubelet's guard takes the Lease under the same name, so a turn of ours would not keep it out.
    kubelet_minor::check_not_held(cx.root).await?;
    lock_files(cx).await?.recover().await?;
    Ok(config)
}

/// The node counts as joined even while its kubelet is getting a new certificate.
async fn lock_files<'a>(cx: &Context<'a>) -> Result<Files<'a>> {
    let mut files = Files::lock(cx.root).await?;
    files.has_joined = true;
    Ok(files)
}

/// Takes back a change that is under way, and gives the other control planes their turn.
pub async fn stand_down(cx: &Context<'_>) -> Result<()> {
    let undone = async { Files::lock(cx.root).await?.abandon().await }.await;
    lease::release(cx.root, &cx.read_config().proxies).await;
    undone
}

//! An `apply` that restarts the control plane, in this node's turn.

use super::lease;
use crate::base::failure::Result;
use crate::config::request::Input;
use crate::engine::apply::Wanted;
use crate::engine::context::{Context, Next};
use crate::engine::progress::Phase;
use crate::engine::verify;

pub async fn round(cx: &Context<'_>, layers: Vec<Input>) -> Result<Next> {
    let config = super::begin(cx).await?;
    cx.progress.enter(Phase::Wait);
    let apply = async {
        let mut files = super::lock_files(cx).await?;
        let wanted = Wanted::read(cx.root, &files, async |_| Ok(layers)).await?;
        let planned = wanted.checked_plan(cx.root, &files).await?;
        cx.progress.enter(Phase::ControlPlane);
        wanted.apply(cx.root, &mut files, &planned).await?;
        planned.plan.check_faults()
    };
    lease::holding(cx, &config.proxies, apply).await?;
    verify::answer(cx, "the layers have been applied");
    Ok(Next::Done)
}

//! The upgrade's last change: the new binaries go in place, and the new kubelet takes over.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;

use super::Job;
use crate::base::failure::{Failure, Reason, Result};
use crate::engine::context::Context;
use crate::engine::progress::Source;
use crate::engine::state::Milestone;
use crate::files::{Files, NewKubelet, restart_kubelet};
use crate::host::backups;
use crate::host::systemd::KUBELET;
use crate::kubeadm::Role;
use crate::node::{binaries, kubelet_minor, membership};

impl Job<'_> {
    pub(super) async fn switch_kubelet(&self, role: Role, files: &mut Files<'_>) -> Result<()> {
        let (cx, root) = (self.cx, self.cx.root);
        let hands_over = cx.has_reached(Milestone::HandingOver)
            || (role == Role::ControlPlane
                && self.upgrades_kubelet
                && kubelet_minor::in_charge(root).await != Some(self.target));
        if hands_over {
            membership::check_other_voters(root).await?;
            cx.reach(Milestone::HandingOver)?;
            files.new_kubelet = NewKubelet::HandOver;
        } else if !self.upgrades_kubelet {
            files.new_kubelet = NewKubelet::LeaveUnstarted;
        }
        self.binaries.install(root, "kubeadm").await?;
        if self.upgrades_kubelet && self.binaries.missing().contains(&"kubelet") {
            cx.reach(Milestone::KubeletReplaced)?;
            self.binaries.install(root, "kubelet").await?;
        }
        let restarted = tokio::select! {
            restarted = self.restart_kubelet(files) => restarted,
            never = report_voters(cx), if hands_over => match never {},
        };
        cx.progress.set_cause(Source::Membership, None);
        restarted?;
        cx.save(|state| state.milestones.retain(|milestone| *milestone != Milestone::HandingOver))
    }

    /// With its layers. If the agent has installed one that does not stay up, the old one goes back.
    async fn restart_kubelet(&self, files: &mut Files<'_>) -> Result<()> {
        let (root, wanted) = (self.cx.root, self.wanted(files).await?);
        let restarted = async {
            let planned = wanted.checked_plan(root, files).await?;
            let is_restarted = wanted.apply(root, files, &planned).await?.iter().any(|unit| unit == KUBELET);
            if is_restarted { Ok(()) } else { restart_kubelet(root, files.new_kubelet).await.map(drop) }
        };
        let Err(failure) = restarted.await else { return Ok(()) };
        if !self.cx.has_reached(Milestone::KubeletReplaced)
            || !matches!(failure.reason, Reason::KubeletUnhealthy | Reason::RestartFailed)
        {
            return Err(failure);
        }
        backups::restore_program(root, &binaries::place(root, "kubelet").await)?;
        let has_made_pods = kubelet_minor::check_restart(root).await.is_err();
        let hint =
            match restart_kubelet(root, if has_made_pods { NewKubelet::HandOver } else { NewKubelet::Refuse }).await {
                Ok(_) => "the old kubelet is back".to_owned(),
                Err(again) => format!("the old kubelet is back, but {}", again.message),
            };
        Err(Failure::new(Reason::RestartFailed, failure.message)
            .hint(format!("correct that and upgrade again; {hint}")))
    }
}

/// Says in the status what a hand-over is waiting for.
async fn report_voters(cx: &Context<'_>) -> Infallible {
    loop {
        sleep(Duration::from_secs(2)).await;
        cx.progress.set_cause(Source::Membership, membership::check_other_voters(cx.root).await.err());
    }
}

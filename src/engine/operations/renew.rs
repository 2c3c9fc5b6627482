//! Renews a control plane's certificates and kubeconfigs in the last tenth of their life.

use std::convert::Infallible;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::time::{sleep, timeout};

use super::{lease, rejoin};
use crate::base::duration::GoDuration;
use crate::base::failure::Result;
use crate::config::request::Operation;
use crate::engine::context::{Context, Next};
use crate::engine::progress::Phase;
use crate::engine::{inbox, verify};
use crate::files::{Files, Plan};
use crate::format::yaml::Node;
use crate::host::paths;
use crate::host::watch::Watch;
use crate::net::kube::{self, Kubeconfig};
use crate::net::pki;
use crate::node::certificates::{self, Certificate, due_at};
use crate::node::{health, kubelet, kubelet_minor};
use crate::status::CertificateInfo;

/// The wait is by the monotonic clock, and the dates are by one that may be set.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
const AFTER_A_FAILURE: Duration = Duration::from_secs(600);

pub fn validity_period(configuration: &Node) -> Option<SignedDuration> {
    configuration.get_str("certificateValidityPeriod")?.parse::<GoDuration>().ok()?.0.try_into().ok()
}

/// Keeps the dates in the status, and asks for a renewal when one is due.
pub async fn watch(cx: &Context<'_>) -> Infallible {
    let mut is_held_back = cx.state().has_failed() && cx.state().request.operation == Operation::Renew;
    loop {
        let (all, now) = (certificates::all(cx.root), Timestamp::now());
        let watched = all.iter().map(|certificate| certificate.path.as_path()).chain([paths::KUBELET_CERT.as_ref()]);
        let mut changes = Watch::new(watched.map(|path| cx.root.at(path)).collect());
        let managed = Files::read(cx.root).map_or(Vec::new(), |files| files.paths().cloned().collect());
        let is_on = all.iter().any(|certificate| certificate.is_leaf) && cx.read_config().agent.certificates.renew;
        let renews =
            |certificate: &Certificate| is_on && certificate.is_renewable() && !managed.contains(&certificate.path);
        let (due, later): (Vec<_>, Vec<_>) = all.iter().partition(|certificate| due_at(&certificate.validity) <= now);
        cx.progress.publisher.update(|status| {
            let info = |own: &Certificate| CertificateInfo { name: own.name.clone(), not_after: own.validity.end };
            status.certificates = all.iter().map(info).collect();
            status.warnings.retain(|warning| !warning.starts_with("the certificate "));
            for certificate in
                due.iter().filter(|certificate| !renews(certificate) && certificate.name != certificates::KUBELET)
            {
                let Certificate { name, validity, .. } = certificate;
                status.warn(&format!(
                    "the certificate {name} expires on {}, and the agent does not renew it",
                    validity.end
                ));
            }
        });
        let mut pause =
            later.iter().map(|certificate| due_at(&certificate.validity).duration_since(now).unsigned_abs()).min();
        if due.into_iter().any(renews) {
            pause = Some(AFTER_A_FAILURE);
            if !std::mem::take(&mut is_held_back)
                && let Err(failure) = inbox::submit_operation(cx.root, Operation::Renew).await
            {
                tracing::warn!("{failure}");
            }
        }
        let _ = timeout(pause.map_or(Duration::MAX, |pause| pause.min(LONGEST_WAIT)), changes.changed()).await;
        sleep(Duration::from_millis(200)).await;
    }
}

pub async fn round(cx: &Context<'_>) -> Result<Next> {
    let (root, config) = (cx.root, super::begin(cx).await?);
    cx.progress.enter(Phase::Wait);
    let renew = async {
        let configuration =
            health::call_as_admin(root, &config.proxies, kube::cluster_configuration).await.unwrap_or_default();
        let (mut files, mut plan, now) = (super::lock_files(cx).await?, Plan::default(), Timestamp::now());
        // Those that were made with the one that is due go with it, so that the components restart once.
        let is_old = |certificate: &Certificate| {
            let due = due_at(&certificate.validity);
            due - certificate.validity.end.duration_since(due) * 4 <= now
        };
        files.plan_certificates(&mut plan, None, is_old, validity_period(&configuration))?;
        cx.progress.enter(Phase::ControlPlane);
        let bootstraps = bootstrap_expired_kubelet(cx, now).await?;
        files.apply(&plan).await?;
        if bootstraps {
            rejoin::await_certificate(root).await?;
        }
        plan.check_faults()
    };
    lease::holding(cx, &config.proxies, renew).await?;
    verify::answer(cx, "the control plane's certificates have been renewed");
    Ok(Next::Done)
}

/// A kubelet whose certificate ran out while it was off does not even start the static pods. A node may ask for its
/// own next one, so it gets one for the moment. Says whether it had to.
async fn bootstrap_expired_kubelet(cx: &Context<'_>, now: Timestamp) -> Result<bool> {
    let root = cx.root;
    let is_expired =
        |own: &Kubeconfig| own.identity.as_deref().and_then(pki::validity).is_some_and(|validity| validity.end < now);
    let Some(own) = kubelet::credentials(root).filter(is_expired) else {
        return Ok(root.at(paths::BOOTSTRAP_CONF).exists());
    };
    let ca = certificates::pair(root, &certificates::directory(root), "ca").unwrap_or_default();
    let user = format!("system:node:{}", kubelet::node_name(root));
    let Some(identity) = pki::passing_identity(&ca, &ca, &user, "system:nodes") else { return Ok(false) };
    // The control plane runs, then, and its own certificates must not wait for this.
    if let Err(failure) = kubelet_minor::check_restart(root).await {
        cx.progress.warn(&format!("the kubelet's certificate has expired, and {}", failure.message));
        return Ok(false);
    }
    rejoin::bootstrap_kubelet(root, &own.with_credentials(None, Some(identity))).await.map(|()| true)
}

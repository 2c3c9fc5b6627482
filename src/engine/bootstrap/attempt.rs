//! Runs kubeadm once, whole, and says what became of it.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::cluster::own_kubeconfig;
use super::decide::{self, Certificates, Standing};
use super::retry_plan::{self, AfterFailure, Observed};
use super::{etcd, watch};
use crate::base::failure::Result;
use crate::checks::job::Job;
use crate::checks::verify;
use crate::engine::context::{Context, Next};
use crate::engine::output::{Exited, run_kubeadm};
use crate::engine::progress::{Phase, Source};
use crate::host::{Root, fs, paths};
use crate::kubeadm::{Action, Cluster, Role, output};
use crate::node::copies::Copies;
use crate::node::leftovers::{self, Baseline};
use crate::node::serving_certificate::ServingCertificate;
use crate::node::{kubelet, pods};

/// Gives nothing if kubeadm has succeeded.
pub async fn run(cx: &Context<'_>, job: &Job, cluster: &Cluster) -> Result<Option<Next>> {
    let root = cx.root;
    let configuration = (job.intent.role == Role::ControlPlane).then_some(&cluster.configuration);
    let baseline = &Baseline::take(root, cx.record().baseline, configuration);
    let mut certificates = Certificates {
        action: job.intent.action,
        inputs_changed: cx.record().cert_inputs_digest != job.cert_inputs_digest(),
        address_lost: job.intent.advertise_address.is_none() && pods::lost_address(root).is_some(),
        rejected: false,
        member_votes: false,
    };
    renew_if_due(cx, certificates)?;
    let member_votes = match etcd::settle(cx, job, baseline).await? {
        // Making way may have taken long, so the node is looked at anew.
        Standing::Stuck => return Ok(Some(Next::Again)),
        standing => standing == Standing::Votes,
    };
    let own_kubeconfig = kubeconfig_to_use(cx, job).await;
    let observed =
        Observed { ours: leftovers::ours(root, baseline), kubelet_is_up: own_kubeconfig.is_some(), member_votes };
    let plan = retry_plan::attempt(&job.intent, baseline, &observed, &cx.state().unknown_phases);
    let config = job.write_config(root, root, job.render_for(cluster)?, own_kubeconfig)?;

    cx.progress.publisher.note(|status| status.attempt += 1);
    cx.progress.enter(Phase::Preflight);
    cx.save_with_marker(|state| {
        state.node.baseline = Some(baseline.clone());
        state.node.cert_inputs_digest = job.cert_inputs_digest();
        state.node.skipped_kubelet_start |= observed.kubelet_is_up;
        if !observed.kubelet_is_up {
            state.node.kubelet_settings_digest = job.kubelet_settings_digest();
        }
    })?;
    let mut copies = Copies::load(root)?;
    let (mut is_past_preflight, kubelet_starts) = (false, Notify::new());
    let arguments = job.arguments(&config, &plan.skipped_phases, &plan.ignored_checks);
    let kubeadm = run_kubeadm(cx, &job.kubeadm.path, arguments, |phase, line| {
        if output::starts_kubelet(line) {
            kubelet_starts.notify_one();
        }
        is_past_preflight |= phase != Phase::Preflight && phase != Phase::of_kubeadm("init");
        if is_past_preflight {
            cx.progress.set_cause(Source::Cluster, None);
        }
        cx.progress.enter(phase);
    });
    let ended = tokio::select! {
        biased;
        exited = kubeadm => exited.map(Ok),
        failed = keep_copies(root, job, &mut copies, baseline) => match failed? {},
        never = prepare_kubelet(root, job, &kubelet_starts) => match never {},
        () = watch::discovery(cx, job) => Ok(Err(Next::Again)),
        next = etcd::watch(cx, job, baseline) => next.map(Err),
    };
    cx.progress.set_cause(Source::Membership, None);
    copies.keep_ours(root, baseline)?;
    if copies.restore_bootstrap(root)? && kubelet::is_down(root).await {
        kubelet::restart(root, "kubeadm had taken its bootstrap credentials").await;
    }
    let failure = match ended? {
        Err(interrupted) => return Ok(Some(interrupted)),
        Ok(Exited::Well) => return cx.save(|state| state.node.kubeadm_succeeded = true).map(|()| None),
        // Being killed says nothing against the join, so it earns no strike.
        Ok(Exited::Killed(failure)) => {
            cx.progress.publisher.count(&failure);
            cx.progress.set_cause(Source::Step, Some(failure));
            return Ok(Some(Next::Later));
        }
        Ok(Exited::Failed(failure)) => failure,
    };
    // What appears after a failed preflight, such as CAs that came late, is not kubeadm's work.
    if !is_past_preflight && observed.ours.is_empty() && !root.at(paths::BOOTSTRAP_CONF).exists() {
        cx.save(|state| state.node.baseline = None)?;
    }
    certificates = Certificates { inputs_changed: false, address_lost: false, member_votes, ..certificates };
    if renew_if_due(cx, Certificates { rejected: output::is_outdated_certificate(&failure.message), ..certificates })? {
        return Ok(Some(Next::Later));
    }
    let kubelet_came_up = !observed.kubelet_is_up && kubelet::credentials(root).is_some();
    let unknown_phases = cx.state().unknown_phases.clone();
    match retry_plan::after_failure(failure, &job.intent, &unknown_phases, kubelet_came_up, cx.progress.root_cause()) {
        AfterFailure::WithoutPhase(phase) => cx.save(|state| state.unknown_phases.extend([phase]))?,
        AfterFailure::Later => return Ok(Some(Next::Later)),
        AfterFailure::Fail(failure) => return Err(failure),
    }
    Ok(Some(Next::Again))
}

/// Says whether there were any of ours to remove.
fn renew_if_due(cx: &Context, certificates: Certificates) -> Result<bool> {
    let Some(baseline) = cx.record().baseline.filter(|_| decide::renews(certificates)) else { return Ok(false) };
    let removed = leftovers::remove_outdated(cx.root, &baseline, certificates.action == Action::Init)?;
    Copies::load(cx.root)?.forget(cx.root, &removed).map(|()| !removed.is_empty())
}

/// A corrected config may be what the kubelet needs to register. Once it has, kubeadm would refuse the name.
async fn kubeconfig_to_use(cx: &Context<'_>, job: &Job) -> Option<&'static str> {
    let own = own_kubeconfig(cx, job).await?;
    if cx.record().kubelet_settings_digest != job.kubelet_settings_digest() {
        verify::own_node(cx.root, &job.config.proxies, false).await.ok()?;
        cx.progress.warn("the Node registered with an earlier config, and keeps that one's labels and taints");
    }
    Some(own)
}

/// It only saves time: a kubelet that finds no certificate makes its own.
async fn prepare_kubelet(root: &Root, job: &Job, kubelet_starts: &Notify) -> Infallible {
    let ([first, second], name) = ([root.clone(), root.clone()], job.intent.node_name.clone());
    let prepared = async {
        let Some(made) = fs::in_background(move || ServingCertificate::make(&first, &name)).await? else {
            return Ok(());
        };
        kubelet_starts.notified().await;
        fs::in_background(move || made.install(&second)).await
    };
    if root.is_real() {
        prepared.await.unwrap_or_else(|failure| tracing::debug!("{failure}"));
    }
    std::future::pending().await
}

async fn keep_copies(root: &Root, job: &Job, copies: &mut Copies, baseline: &Baseline) -> Result<Infallible> {
    let since = Instant::now();
    copies.keep_given(root, &job.named_files(root), Some(baseline))?;
    loop {
        sleep(Duration::from_millis(if since.elapsed() < Duration::from_secs(60) { 100 } else { 500 })).await;
        copies.keep_ours(root, baseline)?;
    }
}

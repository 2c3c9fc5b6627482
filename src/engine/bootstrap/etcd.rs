//! A joining control plane's etcd member: followed while kubeadm works, and cleared away when it is in the way.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};

use super::decide::{self, Etcd, Member, Standing};
use crate::base::failure::{Failure, Reason, Result};
use crate::checks::job::Job;
use crate::checks::{Check, etcd, identity};
use crate::engine::context::{Context, Next};
use crate::engine::progress::{Phase, Source};
use crate::format::args::Component;
use crate::host::{Root, paths};
use crate::kubeadm::Action;
use crate::net::etcd::is_denied;
use crate::node::copies::Copies;
use crate::node::leftovers::{self, Baseline};
use crate::node::membership::{self, Membership, View};
use crate::node::{kubelet, pods};

const LOOK: Duration = Duration::from_secs(1);
/// A learner is promoted within seconds of its start, unless something is wrong.
const SLOW_LEARNER: Duration = Duration::from_secs(15);
/// A promotion that kubeadm had already sent when it was stopped has landed by then.
const PROMOTION_IN_FLIGHT: Duration = Duration::from_secs(2);
const REMOVAL_TRIES: u32 = 5;

fn member(view: &View) -> Member {
    match &view.ours {
        None => Member::Absent,
        Some(member) if member.is_learner => Member::Learner,
        Some(_) => Member::Voter,
    }
}

fn unhealthy(message: impl AsRef<str>) -> Failure {
    Failure::new(Reason::EtcdUnhealthy, message)
}

async fn is_crash_looping(cx: &Context<'_>) -> bool {
    pods::Survey::take(cx.root).await.crash_loop(Component::Etcd, cx.started_at).is_some()
}

/// Clears away a member of ours that can never be promoted. Gives how ours stood before that.
pub async fn settle(cx: &Context<'_>, job: &Job, baseline: &Baseline) -> Result<Standing> {
    let membership = Membership::new(cx.root, baseline).filter(|_| job.intent.action == Action::Join);
    let Some(membership) = membership.filter(|membership| membership.has_manifest() || membership.data().is_some())
    else {
        return Ok(Standing::NotAdded);
    };
    let view = match membership.view(&endpoints(cx, job, true).await?).await {
        Ok(view) => view,
        Err(error) if is_denied(&error) => return Ok(Standing::NotAdded),
        // Our member may be the only one left, and can then speak for itself.
        Err(_) if membership::local_votes(cx.root).await => return Ok(Standing::Votes),
        Err(error) => return Err(unhealthy(format!("cannot list the etcd members: {error}"))),
    };
    let is_crash_looping = is_crash_looping(cx).await;
    let (has_manifest, has_data) = (membership.has_manifest(), membership.data().is_some());
    let standing = decide::standing(Etcd { member: member(&view), has_manifest, has_data, is_crash_looping });
    if standing == Standing::Stuck {
        retire(cx, &membership, &view).await?;
        pods::remove_exited(cx.root, Component::Etcd).await;
        if view.ours.is_some() {
            await_a_peer(cx, &membership).await;
        }
    }
    Ok(standing)
}

/// Until then a new learner would fail too, and hold the only place meanwhile.
async fn await_a_peer(cx: &Context<'_>, membership: &Membership<'_>) {
    while let Ok(view) = membership.view(&cx.record().etcd_endpoints).await
        && let Err(failure) = etcd::check_any_peer(&view).await
    {
        cx.progress.set_cause(Source::Membership, Some(failure));
        cx.progress.set_cause(Source::EtcdPod, None);
        sleep(LOOK).await;
    }
    cx.progress.set_cause(Source::Membership, None);
}

async fn retire(cx: &Context<'_>, membership: &Membership<'_>, view: &View) -> Result<()> {
    Copies::load(cx.root)?.forget(cx.root, [&pods::manifest_path(Component::Etcd)])?;
    membership.retire(view).await
}

/// Removes our learner, so that it blocks nobody. A voter stays.
pub async fn stand_down(cx: &Context<'_>, baseline: &Baseline) -> Result<()> {
    let endpoints = cx.record().etcd_endpoints;
    let Some(membership) = Membership::new(cx.root, baseline).filter(|_| !endpoints.is_empty()) else {
        return Ok(());
    };
    let mut tries = 0;
    loop {
        sleep(PROMOTION_IN_FLIGHT).await;
        let result = match membership.view(&endpoints).await {
            Ok(view) if !decide::retires_on_giving_up(member(&view)) => Ok(()),
            Ok(view) => retire(cx, &membership, &view).await,
            Err(_) if !membership.has_manifest() => Ok(()),
            Err(error) => Err(unhealthy(format!("our etcd learner, if there is one, could not be removed: {error}"))),
        };
        tries += 1;
        if result.is_ok() || tries == REMOVAL_TRIES {
            return result;
        }
    }
}

/// Makes way for a worker. Nothing is removed while a member of ours may still be in the cluster.
pub async fn remove_control_plane(cx: &Context<'_>, job: &Job) -> Result<()> {
    let Some(baseline) = cx.record().baseline else { return Ok(()) };
    if baseline.is_ours(pods::manifest_path(Component::Etcd))
        && pods::Manifest::read(cx.root, Component::Etcd).is_some()
    {
        endpoints(cx, job, true).await?;
        stand_down(cx, &baseline).await?;
        if pods::Manifest::read(cx.root, Component::Etcd).is_some() {
            return Err(identity::elsewhere("this machine's etcd member already votes, and this join is for a worker")
                .hint("finish the control-plane join, or run `kubeadm-agent leave` first"));
        }
    }
    let removed = leftovers::remove(cx.root, leftovers::of_a_control_plane(cx.root, &baseline))?;
    Copies::load(cx.root)?.forget(cx.root, &removed)?;
    cx.save(|state| state.node.etcd_endpoints.clear())
}

/// The endpoints are stored, since giving up must work while the API is down.
async fn endpoints(cx: &Context<'_>, job: &Job, refresh: bool) -> Result<Vec<String>> {
    let known = cx.record().etcd_endpoints;
    if !(refresh || known.is_empty()) || !cx.root.at(paths::ADMIN_CONF).exists() {
        return Ok(known);
    }
    match membership::endpoints_by_admin(cx.root, &job.config.proxies).await {
        Err(error) if known.is_empty() => cx.pause_after(Some(&error), Instant::now()).await,
        Ok(current) if !current.is_empty() && current != known => {
            cx.save(|state| state.node.etcd_endpoints = current)?
        }
        _ => {}
    }
    Ok(cx.record().etcd_endpoints)
}

/// Ends only if the attempt has to be broken off.
pub async fn watch(cx: &Context<'_>, job: &Job, baseline: &Baseline) -> Result<Next> {
    let (mut learner_since, mut failed_looks, mut lacked_vote) = (None, 0, false);
    loop {
        sleep(LOOK).await;
        let Some(membership) = Membership::new(cx.root, baseline).filter(|_| job.intent.action == Action::Join) else {
            continue;
        };
        let (has_manifest, has_data) = (membership.has_manifest(), membership.data().is_some());
        let endpoints = endpoints(cx, job, false).await?;
        let view = match membership.view(&endpoints).await {
            Ok(view) => view,
            Err(error) => {
                failed_looks += 1;
                let is_news = failed_looks > 2 && !endpoints.is_empty() && !is_denied(&error);
                let cause = is_news.then(|| unhealthy(format!("no etcd member answers: {error}")));
                cx.progress.set_cause(Source::Membership, cause);
                sleep(LOOK * failed_looks.min(4) / 2).await;
                continue;
            }
        };
        failed_looks = 0;
        // The cause stays up for a while after a start that may be the good one.
        let is_crash_looping = cx.progress.cause_from(Source::EtcdPod).is_some() && is_crash_looping(cx).await;
        let facts = Etcd { member: member(&view), has_manifest, has_data, is_crash_looping };
        let mut cause = None;
        match decide::standing(facts) {
            Standing::Votes => break,
            Standing::Stuck if facts.member == Member::Absent => {
                let removed = unhealthy("someone removed our etcd member; it will be added again");
                return Err(removed.hint("nothing, unless this repeats"));
            }
            Standing::Stuck => {
                return Err(cx.progress.root_cause().unwrap_or_else(|| unhealthy("our etcd keeps exiting")));
            }
            Standing::Predecessor if !membership.has_manifest() => {
                let found = etcd::check_address_is_free(&view, &baseline.pki).map(|()| None);
                Check::EtcdMemberAddress.judge(&job.intent.ignored_checks, found).result?;
            }
            Standing::CatchingUp if learner_since.get_or_insert_with(Instant::now).elapsed() > SLOW_LEARNER => {
                let has_started = view.ours.as_ref().is_some_and(|member| !member.name.is_empty());
                let state = if has_started { "caught up with the leader" } else { "started" };
                cause = Some(unhealthy(format!("our etcd learner has not {state}")));
            }
            Standing::NotAdded | Standing::Predecessor | Standing::CatchingUp => {}
        }
        lacked_vote = true;
        let cause = etcd::check_members(&view, &baseline.pki, has_manifest).await.err().or(cause);
        // kubeadm would go on waiting for a dead member that has since been removed.
        let was_blocked = cx.progress.cause_from(Source::Membership).is_some();
        if was_blocked && cause.is_none() && cx.progress.phase() == Phase::CheckEtcd {
            return Ok(Next::Again);
        }
        cx.progress.set_cause(Source::Membership, cause);
    }
    cx.progress.set_cause(Source::Membership, None);
    if lacked_vote {
        wake_api_server(cx.root).await;
    }
    std::future::pending().await
}

/// One that started before its etcd may give up on it, and the kubelet would then hold its next start back.
async fn wake_api_server(root: &Root) {
    let voted_at = SystemTime::now();
    while let Some(server) = pods::Survey::take(root).await.latest(Component::ApiServer)
        && server.created() < voted_at
    {
        if server.has_exited() {
            return kubelet::restart(root, "etcd is up, and the API server is waiting out a crash").await;
        }
        sleep(LOOK).await;
    }
}

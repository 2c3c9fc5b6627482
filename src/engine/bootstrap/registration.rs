//! Follows the kubelet from its start to its Node, and wakes it when its API server comes back.

use std::cell::Cell;
use std::convert::Infallible;
use std::time::Duration;

use serde_json::Value as Json;
use tokio::time::{Instant, sleep};

use super::decide::{Outage, restarts_kubelet};
use super::watch::until_kubelet_is_configured;
use crate::base::failure::{Failure, Reason};
use crate::checks::discovery::token_refused;
use crate::checks::job::Job;
use crate::checks::verify;
use crate::engine::context::Context;
use crate::engine::progress::{Phase, Source};
use crate::host::{Root, paths};
use crate::net::http::{self, Client, Fault, Route};
use crate::net::kube::{self, Kubeconfig};
use crate::net::obstacle::Obstacle;
use crate::net::pace::FIRST_CONNECT_TIMEOUT;
use crate::node::kubelet;

const CERTIFICATE_REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests?limit=1";
const LOCAL_LOOK: Duration = Duration::from_millis(20);
/// A healthy kubelet has its certificate by then, and the cluster is spared our probe.
const HEAD_START: Duration = Duration::from_secs(1);
/// From then on, an error in the kubelet's log counts as the cause.
const SLOW: Duration = Duration::from_secs(8);
const SLOWEST_LOOK: Duration = Duration::from_secs(5);

/// The Node as its registration showed it, and when.
pub type Registered = Cell<Option<(Json, Instant)>>;

/// What the probes of the kubelet's API server have shown so far.
struct Server {
    route: Route,
    last_up: Instant,
    kubelet_started: Instant,
    outage: Outage,
}

pub async fn follow(cx: &Context<'_>, job: &Job, registered: &Registered) -> Infallible {
    until_kubelet_is_configured(cx, LOCAL_LOOK).await;
    let now = Instant::now();
    let mut server = Server { route: Route::default(), last_up: now, kubelet_started: now, outage: Outage::default() };
    await_certificate(cx.root, HEAD_START).await;
    let node = loop {
        let config = kubelet::credentials(cx.root).or_else(|| Kubeconfig::load(cx.root, paths::BOOTSTRAP_CONF));
        let Some((client, config)) = config.and_then(|config| Some((config.client(&job.config.proxies).ok()?, config)))
        else {
            sleep(HEAD_START).await;
            continue;
        };
        let (asked, was_up) = (Instant::now(), server.outage.failed_probes == 0);
        let probe = async {
            server.route.check(&client, if was_up { FIRST_CONNECT_TIMEOUT } else { cx.connect_timeout() }).await?;
            look(cx.root, &client, &config, was_up).await
        };
        match probe.await {
            Ok(Some(node)) => break node,
            Ok(None) => server.is_up(cx, config.node_name().is_some()).await,
            Err(error) => server.is_down(cx, &config, error, asked).await,
        }
    };
    cx.progress.set_cause(Source::Registration, None);
    registered.set(Some((node, Instant::now())));
    std::future::pending().await
}

impl Server {
    async fn is_up(&mut self, cx: &Context<'_>, has_certificate: bool) {
        let outage =
            Outage { length: self.last_up.elapsed(), since_restart: self.kubelet_started.elapsed(), ..self.outage };
        if restarts_kubelet(outage) {
            kubelet::restart(cx.root, "its API server is up").await;
            self.outage.earlier_restarts += 1;
            self.kubelet_started = Instant::now();
        }
        (self.outage.failed_probes, self.last_up) = (0, Instant::now());
        let waited = self.kubelet_started.elapsed();
        let (failure, is_certain) = why_unregistered(cx.root, has_certificate, waited > SLOW).await;
        let is_news = is_certain || waited > verify::SLOWEST_START;
        cx.progress.set_cause(Source::Registration, is_news.then(|| failure.clone()));
        cx.progress.keep_for_the_end(failure);
        if has_certificate {
            sleep((waited / 10).clamp(LOCAL_LOOK, SLOWEST_LOOK)).await;
        } else {
            await_certificate(cx.root, if waited > 2 * SLOW { SLOWEST_LOOK } else { 2 * HEAD_START }).await;
        }
    }

    async fn is_down(&mut self, cx: &Context<'_>, config: &Kubeconfig, error: http::Error, asked: Instant) {
        let is_local = config.is_local();
        self.outage.failed_probes += 1;
        self.route.note(&error);
        self.outage.was_throttled = !is_local && error.fault == Fault::Status(429);
        let obstacle = obstacle(config, error);
        if is_local {
            // Our own API server takes its time to start, and refuses good tokens until it has.
            let is_refusal = obstacle.failure.reason == Reason::TokenNotAccepted
                && self.outage.failed_probes > 1
                && crate::node::health::check_api_server(cx.root).await.is_ok();
            let is_slow = self.last_up.elapsed() > verify::SLOWEST_START;
            cx.progress.set_cause(Source::Registration, (is_refusal || is_slow).then(|| obstacle.failure.clone()));
            cx.progress.keep_for_the_end(obstacle.failure);
            sleep(if is_slow { HEAD_START } else { 5 * LOCAL_LOOK }).await;
        } else if cx.progress.phase() == Phase::Wait {
            // The wait for the cluster is probing the same server, and one of us is enough.
            self.outage.failed_probes += 1;
            while cx.progress.phase() == Phase::Wait {
                sleep(LOCAL_LOOK).await;
            }
        } else {
            cx.pause(Source::Registration, obstacle, asked).await;
        }
    }
}

async fn await_certificate(root: &Root, limit: Duration) {
    let since = Instant::now();
    while since.elapsed() < limit && !root.follow(paths::KUBELET_CERT).exists() {
        sleep(LOCAL_LOOK).await;
    }
    // The certificate may be there and unusable, which must not make this a busy loop.
    if kubelet::credentials(root).is_none() {
        sleep(limit.saturating_sub(since.elapsed())).await;
    }
}

/// Gives the Node if it is ours. Without a certificate there is no name, and only the server can be checked.
async fn look(root: &Root, client: &Client, config: &Kubeconfig, may_wait: bool) -> Result<Option<Json>, http::Error> {
    let Some(name) = config.node_name() else {
        return match client.get("/readyz").await {
            // Our own server takes the kubelet's request for a certificate a second before it is ready.
            Err(error) if config.is_local() && error.fault == Fault::Status(500) => {
                client.get(CERTIFICATE_REQUESTS).await.map_err(|_| error)
            }
            ready => ready,
        }
        .map(|_| None);
    };
    if may_wait {
        return kube::await_node(client, &name, |node| kubelet::has_posted(root, node)).await;
    }
    Ok(kube::node(client, &name).await?.filter(|node| kubelet::has_posted(root, node)))
}

/// Also says whether there is more to it than a slow machine.
async fn why_unregistered(root: &Root, has_certificate: bool, reads_log: bool) -> (Failure, bool) {
    let unhealthy = |message: String| Failure::new(Reason::KubeletUnhealthy, message);
    if has_certificate && !kubelet::Settings::read(root).registers_node() {
        let failure = unhealthy("the kubelet has not registered its Node, since registerNode is false".to_owned());
        return (failure.hint("remove that setting, or create the Node yourself"), reads_log);
    }
    let topic = if has_certificate { "register node" } else { "certificate signing request" };
    let is_about_it = |line: &str| line.contains(topic) && !line.contains("system:anonymous");
    let logged = if reads_log { kubelet::logged_error(root, is_about_it).await } else { None };
    let why = logged.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    let failure = if has_certificate {
        unhealthy(format!("the kubelet has not registered its Node{why}"))
    } else {
        unhealthy(format!("the kubelet has not been given its certificate{why}"))
            .hint("check `kubectl get csr`, and that kube-controller-manager runs and approves node certificates")
    };
    (failure, logged.is_some())
}

fn obstacle(config: &Kubeconfig, error: http::Error) -> Obstacle {
    let failure = match (&config.token, error.fault) {
        (Some(token), Fault::Status(401)) => {
            token_refused(token, "the API server refuses it, so the kubelet cannot get its certificate")
        }
        _ if config.is_local() => {
            Failure::new(Reason::ControlPlaneUnhealthy, format!("this node's kube-apiserver is not ready: {error}"))
        }
        _ => return Obstacle::api(&config.server, error),
    };
    Obstacle::new(failure, error)
}

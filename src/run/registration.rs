//! Follows the kubelet from its start to its Node, and wakes it when its API server comes back.
//!
//! Left alone, a kubelet that missed its server sleeps up to 32 s before it asks for a certificate again.

use std::time::Duration;

use serde_json::Value as Json;
use tokio::time::{Instant, sleep};

use super::gate::token_refused;
use super::{Run, Witness};
use crate::failure::{Failure, Reason};
use crate::host::paths;
use crate::job::Job;
use crate::net::http::{self, Client, Fault, Route};
use crate::net::kube::{self, Kubeconfig};
use crate::node::kubelet;
use crate::node::verify::{self, Obstacle};
use crate::pace::FIRST_PATIENCE;

const LOCAL_LOOK: Duration = Duration::from_millis(20);
/// A healthy kubelet has its certificate by then, and the cluster is spared our probe.
const HEAD_START: Duration = Duration::from_secs(1);
/// The kubelet's own retries ride out a shorter outage, or one dead backend among live ones.
const WORTH_A_RESTART: Duration = Duration::from_millis(1500);
const SLOW: Duration = Duration::from_secs(15);
const SLOW_LOCAL_SERVER: Duration = Duration::from_secs(30);

impl Run<'_> {
    /// Gives the Node once it is there and ours.
    pub(super) async fn registration(&self, job: &Job) -> Json {
        while !(self.node().footprint.is_some() && kubelet::is_configured(self.root)) {
            sleep(LOCAL_LOOK).await;
        }
        let mut last_up = Instant::now();
        let (mut misses, mut route, mut waiting_since) = (0, Route::default(), Instant::now());
        let (mut is_strained, mut restarts) = (false, 0);
        self.await_certificate(HEAD_START).await;
        loop {
            let config = kubelet::credentials(self.root).or_else(|| Kubeconfig::load(self.root, paths::BOOTSTRAP_CONF));
            let Some((client, config)) =
                config.and_then(|config| Some((config.client(&job.config.proxies).ok()?, config)))
            else {
                sleep(HEAD_START).await;
                continue;
            };
            let is_local = config.is_local();
            let asked = Instant::now();
            let probe = async {
                route.check(&client, if misses == 0 { FIRST_PATIENCE } else { self.patience() }).await?;
                self.look(&client, config.node_name(), misses == 0).await
            };
            match probe.await {
                Ok(Some(node)) => {
                    self.testify(Witness::Registration, None);
                    return node;
                }
                Ok(None) => {
                    // A kubelet that starts lists everything anew, which a flapping or struggling server can do without.
                    let is_rested = restarts == 0 || waiting_since.elapsed() > SLOW * restarts;
                    if misses > 1 && last_up.elapsed() > WORTH_A_RESTART && is_rested && !is_strained {
                        restarts += 1;
                        kubelet::restart(self.root, "its API server is up").await;
                        waiting_since = Instant::now();
                    }
                    let is_slow = waiting_since.elapsed() > SLOW;
                    self.testify(
                        Witness::Registration,
                        if is_slow { Some(self.why_unregistered(config.node_name().is_some()).await) } else { None },
                    );
                    misses = 0;
                    last_up = Instant::now();
                    match config.node_name() {
                        Some(_) => {
                            sleep(asked.elapsed().min(LOCAL_LOOK).max(waiting_since.elapsed() / 10).min(SLOW / 3)).await
                        }
                        None => self.await_certificate(if is_slow { SLOW / 3 } else { 2 * HEAD_START }).await,
                    }
                }
                Err(error) => {
                    misses += 1;
                    route.note(&error);
                    is_strained = !is_local && matches!(error.fault, Fault::Status(429));
                    let obstacle = obstacle(&config, error, is_local);
                    // Our own API server takes its time to start, and costs the cluster nothing to ask.
                    if is_local {
                        let is_refusal = obstacle.failure.reason == Reason::TokenNotAccepted
                            && misses > 1
                            && verify::check_control_plane(self.root).await.is_ok();
                        let mut cause =
                            (is_refusal || last_up.elapsed() > SLOW_LOCAL_SERVER).then_some(obstacle.failure);
                        // A pod that cannot even be started has no log of its own.
                        if let Some(cause) = cause.as_mut().filter(|_| !is_refusal) {
                            cause.message += &kubelet::complaint(self.root, "\"kube-apiserver-").await;
                        }
                        self.testify(Witness::Registration, cause);
                        sleep(if last_up.elapsed() > SLOW_LOCAL_SERVER { HEAD_START } else { 5 * LOCAL_LOOK }).await;
                    } else if self.publisher.current().status.phase == "wait" {
                        // The gate is probing the same server, and one of us is enough.
                        misses += 1;
                        while self.publisher.current().status.phase == "wait" {
                            sleep(LOCAL_LOOK).await;
                        }
                    } else {
                        self.pause(Witness::Registration, obstacle, asked).await;
                    }
                }
            }
        }
    }

    async fn await_certificate(&self, limit: Duration) {
        let since = Instant::now();
        while since.elapsed() < limit && !self.root.follow(paths::KUBELET_CERT).exists() {
            sleep(LOCAL_LOOK).await;
        }
        // The certificate may be there and unusable, which must not make this a busy loop.
        if kubelet::credentials(self.root).is_none() {
            sleep(limit.saturating_sub(since.elapsed())).await;
        }
    }

    /// Gives the Node if it is ours. Without a certificate there is no name, and only the server can be checked.
    async fn look(&self, client: &Client, name: Option<String>, may_wait: bool) -> Result<Option<Json>, http::Error> {
        let Some(name) = name else { return client.get("/readyz").await.map(|_| None) };
        if may_wait {
            return kube::await_node(client, &name, |node| verify::is_ours(self.root, node)).await;
        }
        Ok(kube::node(client, &name).await?.filter(|node| verify::is_ours(self.root, node)))
    }

    async fn why_unregistered(&self, has_certificate: bool) -> Failure {
        let last = kubelet::complaint(self.root, if has_certificate { "register node" } else { "certificate" }).await;
        if has_certificate {
            return Failure::new(Reason::KubeletUnhealthy, format!("the kubelet has not registered its Node{last}"));
        }
        Failure::new(Reason::KubeletUnhealthy, format!("the kubelet has not been given its certificate{last}"))
            .hint("check `kubectl get csr`, and that kube-controller-manager runs and approves node certificates")
    }
}

fn obstacle(config: &Kubeconfig, error: http::Error, is_local: bool) -> Obstacle {
    let failure = match (&config.token, error.fault) {
        (Some(token), Fault::Status(401)) => {
            token_refused(token, "the API server refuses it, so the kubelet cannot get its certificate")
        }
        _ if is_local => {
            Failure::new(Reason::ControlPlaneUnhealthy, format!("this node's kube-apiserver is not ready: {error}"))
        }
        _ => return Obstacle::api(&config.server, error),
    };
    Obstacle { failure, error: Some(error) }
}

//! Conditions and Events on this machine's Node, written with the kubelet's credentials.

use std::time::Duration;

use serde_json::json;

use super::{Channel, event};
use crate::config::agent::Report;
use crate::host::Root;
use crate::net::http::{self, Fault};
use crate::net::{kube, pace};
use crate::node::kubelet;
use crate::status::publisher::Published;
use crate::status::{Condition, State};

const PREFIX: &str = "KubeadmAgent";

pub struct Reporter<'a> {
    root: &'a Root,
    delivered: Vec<Condition>,
}

impl<'a> Reporter<'a> {
    pub fn new(root: &'a Root) -> Self {
        Self { root, delivered: Vec::new() }
    }
}

impl Channel for Reporter<'_> {
    const NAME: &'static str = "the Node";
    const SLOWEST: Duration = Duration::from_secs(40);

    async fn deliver(&mut self, published: &Published, report: &Report) -> Result<(), http::Error> {
        self.write(published, report).await.map_err(|error| {
            let pause = (error.fault == Fault::Status(429)).then(|| pace::after_throttled_report(pace::random_seed()));
            http::Error { retry_after: error.retry_after.max(pause), ..error }
        })
    }
}

impl Reporter<'_> {
    async fn write(&mut self, published: &Published, report: &Report) -> Result<(), http::Error> {
        let Published { status, proxies, owns_node, .. } = published;
        // A join that is getting on has nothing to say yet, and a server that cannot be reached needs no more callers.
        let is_quiet = matches!(status.state, State::Pending | State::Running)
            || (status.state == State::Waiting && status.reason == Some(crate::base::failure::Reason::ApiUnreachable));
        if !report.node || !owns_node || is_quiet || status.conditions == self.delivered {
            return Ok(());
        }
        let Ok((client, name)) = kubelet::client(self.root, proxies) else { return Ok(()) };
        let node = kube::node(&client, &name).await?.filter(|node| kubelet::is_of_this_boot(self.root, node));
        let node = node.ok_or_else(|| http::Error::new(Fault::Local, format!("the Node {name} is not registered")))?;
        let mut changed = Vec::new();
        for condition in &status.conditions {
            let kind = format!("{PREFIX}{}", condition.kind);
            let wanted = json!({"type": kind, "status": condition.status, "reason": condition.reason, "message": condition.message});
            let held = kube::condition(&node, &kind);
            let is_same = |field| held.is_some_and(|held| held[field].as_str().unwrap_or_default() == wanted[field]);
            if ["status", "reason", "message"].into_iter().all(is_same) {
                continue;
            }
            if event::is_news(condition) {
                // The kubelet gives its own Events the name for a UID, and kubectl looks for that.
                event::post(
                    &client,
                    &json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": name}),
                    status,
                    condition,
                )
                .await?;
            }
            let (mut stamped, now) =
                (wanted.clone(), json!(status.updated_at.round(jiff::Unit::Second).unwrap_or_default()));
            stamped["lastTransitionTime"] =
                held.filter(|_| is_same("status")).map_or(now.clone(), |held| held["lastTransitionTime"].clone());
            stamped["lastHeartbeatTime"] = now;
            changed.push(stamped);
        }
        if !changed.is_empty() {
            kube::patch(
                &client,
                &format!("{}/status", kube::node_path(&name)),
                &json!({"status": {"conditions": changed}}),
            )
            .await?;
        }
        self.delivered = status.conditions.clone();
        Ok(())
    }
}

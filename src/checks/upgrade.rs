//! Whether the cluster is fit for this node's upgrade. They change nothing.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::Value as Json;

use crate::base::address;
use crate::base::failure::{Failure, Reason, Result};
use crate::format::yaml::{self, Node};
use crate::host::Root;
use crate::kubeadm::upgrade::{self, Running};
use crate::kubeadm::{CONTROL_PLANE_ROLE, Version};
use crate::net::http::{self, Client};
use crate::net::kube;
use crate::net::proxy::Proxies;
use crate::node::{health, kubelet, membership};

pub const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config";
/// On that ConfigMap, while the first control plane upgrades. It is all that a worker can read.
pub const UNDER_WAY: &str = "kubeadm-agent/upgrading-to";
const API_SERVER_PODS: &str = "/api/v1/namespaces/kube-system/pods?labelSelector=component%3Dkube-apiserver";

fn version(text: &Json) -> Option<Version> {
    text.as_str()?.parse().ok()
}

fn recorded(configuration: &Node) -> Result<Version> {
    let unknown = || {
        Failure::new(Reason::VersionSkew, "the ConfigMap kubeadm-config does not say which version the cluster runs")
    };
    configuration.get_str("kubernetesVersion").and_then(|text| text.parse().ok()).ok_or_else(unknown)
}

/// The tag of each API server's image, by its node.
pub async fn api_servers(admin: &Client) -> Result<Vec<(String, String)>, http::Error> {
    let tagged = |pod: &Json| {
        let tag = crate::kubeadm::images::tag(pod["spec"]["containers"][0]["image"].as_str()?)?;
        Some((pod["spec"]["nodeName"].as_str()?.to_owned(), tag.to_owned()))
    };
    Ok(kube::list(admin, API_SERVER_PODS).await?.iter().filter_map(tagged).collect())
}

pub async fn control_plane(
    root: &Root,
    proxies: &Proxies,
    configuration: &Node,
    target: Version,
    is_forced: bool,
) -> Result<()> {
    let read = async |admin: &Client| tokio::try_join!(kube::list(admin, "/api/v1/nodes?"), api_servers(admin));
    let (nodes, servers) = health::call_as_admin(root, proxies, read).await.map_err(|obstacle| obstacle.failure)?;
    let running = Running {
        cluster: recorded(configuration)?,
        api_servers: servers.iter().filter_map(|(_, tag)| tag.parse().ok()).collect(),
        kubelets: nodes.iter().filter_map(|node| version(&node["status"]["nodeInfo"]["kubeletVersion"])).collect(),
    };
    upgrade::check_control_plane(target, &running, is_forced)?;
    membership::check_other_voters(root).await?;
    if is_forced {
        return Ok(());
    }
    health::check_control_plane(root).await?;
    // A Node without a network plugin is not Ready either, but its kubelet reports.
    let is_down = |node: &&Json| {
        node["metadata"]["labels"].get(CONTROL_PLANE_ROLE).is_some()
            && kube::condition(node, "Ready").is_none_or(|ready| ready["status"] == "Unknown")
    };
    match nodes.iter().find(is_down).and_then(|node| node["metadata"]["name"].as_str()) {
        Some(name) => Err(Failure::new(Reason::ControlPlaneUnhealthy, format!("the control plane {name} is down"))
            .hint("bring it back or delete its Node, or pass --force")),
        None => Ok(()),
    }
}

pub async fn worker(root: &Root, proxies: &Proxies, target: Version) -> Result<()> {
    let read = async |client: &Client, _: &str| {
        let endpoints = client.get_json("/api/v1/namespaces/default/endpoints/kubernetes").await.unwrap_or_default();
        Ok((client.get_json(CONFIG_MAP).await?, client.get_json("/version").await?, endpoints["subsets"][0].clone()))
    };
    let (map, answering, subset) = kubelet::call_api(root, proxies, read).await?;
    // Each API server is asked at its own address, where a worker can reach that.
    let ask = async |entry: &Json| {
        let mut own = kubelet::credentials(root)?;
        own.server =
            format!("https://{}:{}", address::host(address::ip(entry["ip"].as_str()?)?), subset["ports"][0]["port"]);
        let client = own.client(proxies).ok()?;
        client.tcp_probe(Duration::from_secs(1)).await.ok()?;
        version(&client.get_json("/version").await.ok()?["gitVersion"])
    };
    let others = join_all(subset["addresses"].as_array().into_iter().flatten().map(ask)).await;
    let configuration =
        yaml::parse("", map["data"]["ClusterConfiguration"].as_str().unwrap_or_default())?.pop().unwrap_or_default();
    let api_servers = others.into_iter().chain([version(&answering["gitVersion"])]).flatten().collect();
    let running = Running { cluster: recorded(&configuration)?, api_servers, kubelets: Vec::new() };
    upgrade::check_worker(target, &running, version(&map["metadata"]["annotations"][UNDER_WAY]) >= Some(target))
}

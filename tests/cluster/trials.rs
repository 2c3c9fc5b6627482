//! Joins under faults, for the agent and for plain kubeadm. The tests and the benchmark both run these.
//!
//! Each gives the time from the end of its fault until the sentinel exists and the Node is Ready. `spread`, from 0
//! to 1, lengthens the fault, so that over many runs no polling interval is favoured.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::lab::{Cluster, Node, SENTINEL, TOKEN, seconds};

pub type Trial = fn(&Cluster, f64) -> Duration;

/// Those that start with `cp-` need a cluster of their own.
pub const TRIALS: [(&str, Trial); 14] = [
    ("healthy", |cluster, _| untroubled(&cluster.worker())),
    ("api-refused", |cluster, spread| outage(&cluster.worker(), "refuse", 6443, 10.0 + 15.0 * spread)),
    ("api-dropped", |cluster, spread| outage(&cluster.worker(), "drop", 6443, 10.0 + 15.0 * spread)),
    ("api-lost-mid-join", api_lost_mid_join),
    ("runtime-late", runtime_late),
    ("token-late", token_late),
    ("outage-outlasts-kubeadm", outage_outlasts_kubeadm),
    ("power-loss", power_loss),
    ("run-twice", run_twice),
    ("wrong-ca-hash", wrong_ca_hash),
    ("cp-healthy", |cluster, _| untroubled(&cluster.control_plane("cp2"))),
    ("cp-two-at-once", two_at_once),
    ("cp-peers-blocked", peers_blocked),
    ("cp-power-loss-as-learner", power_loss_as_learner),
];

fn untroubled(node: &Node) -> Duration {
    let started = node.begin();
    node.joined() - started
}

fn outage(node: &Node, manner: &str, port: u16, length: f64) -> Duration {
    node.cut(manner, port);
    node.begin();
    mend_after(node, length)
}

fn mend_after(node: &Node, length: f64) -> Duration {
    sleep(seconds(length));
    let mended = node.mend();
    node.joined() - mended
}

fn api_lost_mid_join(cluster: &Cluster, spread: f64) -> Duration {
    let node = cluster.worker();
    node.begin();
    node.await_file("/var/lib/kubelet/kubeadm-flags.env");
    node.cut("refuse", 6443);
    mend_after(&node, 10.0 + 52.0 * spread)
}

fn late(node: &Node, spread: f64, arrive: impl FnOnce()) -> Duration {
    node.begin();
    sleep(seconds(5.0 + 15.0 * spread));
    arrive();
    let arrived = Instant::now();
    node.joined() - arrived
}

fn runtime_late(cluster: &Cluster, spread: f64) -> Duration {
    let node = cluster.worker();
    node.sh("systemctl stop containerd");
    late(&node, spread, || drop(node.sh("systemctl start containerd")))
}

/// A token of the node's own, which the cluster does not have yet.
pub fn own_token(node: &Node) -> String {
    format!("{:x>6}.0123456789abcdef", node.name)
}

fn token_late(cluster: &Cluster, spread: f64) -> Duration {
    let mut node = cluster.worker();
    node.config = node.config.replace(TOKEN, &own_token(&node));
    late(&node, spread, || drop(cluster.lab.run(&["exec", "cp1", "kubeadm", "token", "create", &own_token(&node)])))
}

/// Stands for an outage of more than kubeadm's five minutes.
fn outage_outlasts_kubeadm(cluster: &Cluster, spread: f64) -> Duration {
    let mut node = cluster.worker();
    node.config += "timeouts: {discovery: 10s}\n";
    outage(&node, "refuse", 6443, 15.0 + 15.0 * spread)
}

fn power_loss(cluster: &Cluster, _: f64) -> Duration {
    let node = cluster.worker();
    node.cut("refuse", 6443);
    node.begin();
    sleep(seconds(3.0));
    boot_mended(&node)
}

fn boot_mended(node: &Node) -> Duration {
    let booted = node.power_cycle(|| {
        node.mend();
    });
    node.joined() - booted
}

fn run_twice(cluster: &Cluster, _: f64) -> Duration {
    let node = cluster.worker();
    untroubled(&node);
    let (kubelet, started) = (node.pid_of("kubelet"), node.begin());
    assert_eq!(node.exit_code(), 0);
    let took = started.elapsed();
    assert_eq!(node.pid_of("kubelet"), kubelet);
    took
}

pub fn with_wrong_ca_hash(config: &str) -> String {
    let (head, tail) = config.split_once("sha256:").unwrap();
    format!("{head}sha256:{}{}", "0".repeat(64), &tail[64..])
}

/// Retrying cannot help, so the time is that to a refusal.
fn wrong_ca_hash(cluster: &Cluster, _: f64) -> Duration {
    let mut node = cluster.worker();
    node.config = with_wrong_ca_hash(&node.config);
    let started = node.begin();
    assert!(node.exit_code() != 0 && !node.has(SENTINEL));
    started.elapsed()
}

fn two_at_once(cluster: &Cluster, _: f64) -> Duration {
    let nodes = ["cp2", "cp3"].map(|name| cluster.control_plane(name));
    let started = nodes.each_ref().map(Node::begin)[0];
    nodes.iter().map(Node::joined).max().unwrap() - started
}

/// A control plane that is given its CAs as files and no certificate key, as Cluster API does it.
pub fn with_cas_on_disk(cluster: &Cluster) -> Node<'_> {
    let node = cluster.node("cp2", cluster.config("worker") + "controlPlane: {}\n");
    for name in [
        "ca.crt",
        "ca.key",
        "front-proxy-ca.crt",
        "front-proxy-ca.key",
        "etcd/ca.crt",
        "etcd/ca.key",
        "sa.pub",
        "sa.key",
    ] {
        let path = format!("/etc/kubernetes/pki/{name}");
        node.put(&path, cluster.sh(&format!("cat {path}")));
    }
    node
}

/// Stands for a block of more than kubeadm's two minutes.
fn peers_blocked(cluster: &Cluster, spread: f64) -> Duration {
    let mut node = with_cas_on_disk(cluster);
    node.config += "timeouts: {etcdAPICall: 10s}\n";
    outage(&node, "refuse", 2380, 20.0 + 15.0 * spread)
}

/// Leaves the node with a learner that cannot be promoted.
pub fn stall_as_learner(node: &Node) {
    node.cut("refuse", 2380);
    node.begin();
    node.await_file("/etc/kubernetes/manifests/etcd.yaml");
}

fn power_loss_as_learner(cluster: &Cluster, _: f64) -> Duration {
    let node = cluster.control_plane("cp2");
    stall_as_learner(&node);
    boot_mended(&node)
}

//! From a node with no binaries and no images to its first pod: the agent beside the documented recipe. Needs root.
//!
//! `cargo bench --bench stock -- [RUNS] [worker] [control-plane]`

#![allow(clippy::unwrap_used)]

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/cluster/lab.rs"]
mod lab;
#[path = "../tests/cluster/members.rs"]
mod members;
#[path = "../tests/cluster/mirror.rs"]
mod mirror;

use lab::{CONFIG, Cluster, Contender, Node, SENTINEL, project_file};
use serde_json::json;

const FIRST_POD: &str = "/run/first-pod";

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Recipe,
    /// The same with `imagePullSerial: false`.
    ParallelPulls,
    Agent,
}

struct Run {
    seconds: f64,
    peak_megabytes: f64,
}

/// A stand-in for kube-proxy, with its image, that leaves a file on each new node.
fn cluster(version: &str, total: u32) -> Cluster {
    let cluster = Cluster::empty("bench", version, Contender::Agent);
    cluster.serve_downloads(total);
    cluster.up(|config| config);
    let container = json!({
        "name": "first",
        "image": format!("registry.k8s.io/kube-proxy:v{version}"),
        "command": ["/bin/busybox", "sh", "-c", format!(": > /host{FIRST_POD}; exec /bin/busybox sleep inf")],
        "volumeMounts": [{"name": "run", "mountPath": "/host/run"}],
    });
    let pod = json!({
        "hostNetwork": true,
        "automountServiceAccountToken": false,
        "tolerations": [{"operator": "Exists"}],
        "containers": [container],
        "volumes": [{"name": "run", "hostPath": {"path": "/run"}}],
    });
    let labels = json!({"app": "first"});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    let set = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "first"}, "spec": spec});
    cluster.lab.feed(&["kubectl", "create", "-f", "-"], set.to_string().as_bytes());
    cluster.settle();
    cluster
}

/// The recipe is given the kubelet's unit beforehand, and checks no checksum.
fn follow_recipe(node: &mut Node, programs: &str) {
    node.put("/etc/systemd/system/kubelet.service", project_file("systemd/kubelet.service"));
    node.put("/etc/systemd/system/kubelet.service.d/10-kubeadm.conf", project_file("systemd/10-kubeadm.conf"));
    let url = format!("https://dl.k8s.io/release/v{}/bin/linux/amd64", node.cluster.lab.version);
    node.command = format!(
        "cd /usr/bin && curl -fsSL --remote-name-all $(printf '{url}/%s ' {programs}) && chmod +x {programs} && \
         kubeadm join --config {CONFIG} && install -D /dev/null {SENTINEL}"
    );
}

fn run(cluster: &Cluster, role: &str, way: Way) -> Run {
    let (name, programs) = match role {
        "worker" => (cluster.next_worker(), "kubeadm kubelet"),
        _ => ("cp2".to_owned(), "kubeadm kubelet kubectl"),
    };
    let mut node = cluster.boot_stock(&name, cluster.config(role), None);
    if way == Way::Agent {
        node.sh("kubeadm-agent install");
        node.layer("kubernetes", &format!("kubernetes: {{version: v{}}}", cluster.lab.version));
    } else {
        follow_recipe(&mut node, programs);
    }
    if way == Way::ParallelPulls {
        node.config = node.config.replace("nodeRegistration:\n", "nodeRegistration:\n  imagePullSerial: false\n");
    }
    node.sh("sync");
    let started = node.begin();
    node.await_file(FIRST_POD);
    let seconds = started.elapsed().as_secs_f64();
    node.joined();
    let mut peak_megabytes = 0.0;
    if way == Way::Agent {
        let script = "awk '/VmHWM/ {print $2}' /proc/$(systemctl show -P MainPID kubeadm-agent)/status";
        peak_megabytes = node.sh(script).trim().parse::<f64>().unwrap() * 1024.0 / 1e6;
    }
    if role == "control-plane" {
        members::discard_cp2(node);
    }
    Run { seconds, peak_megabytes }
}

/// The ways take turns, each on a fresh node of one cluster.
fn compare(version: &str, role: &str, total: u32, runs: usize) {
    let cluster = cluster(version, total);
    let once = |way| run(&cluster, role, way);
    let results: Vec<_> = (0..runs).map(|_| [Way::Recipe, Way::ParallelPulls, Way::Agent].map(once)).collect();
    let [recipe, parallel, agent] = [0, 1, 2].map(|way| {
        let times = results.iter().map(|runs| runs[way].seconds);
        let (least, most) = (times.clone().fold(f64::MAX, f64::min), times.clone().fold(0.0, f64::max));
        let mean = times.sum::<f64>() / runs as f64;
        (mean, format!("{mean:.1} ({least:.1} to {most:.1})"))
    });
    let peak = results.iter().map(|[.., agent]| agent.peak_megabytes).fold(0.0, f64::max);
    let [gain, over_parallel] = [recipe.0 / agent.0, parallel.0 / agent.0];
    println!(
        "| {role} | {total} | {} | {} | {} | {gain:.2}x | {over_parallel:.2}x | {peak:.1} |",
        recipe.1, parallel.1, agent.1
    );
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let runs = words.iter().find_map(|word| word.parse().ok()).unwrap_or(5);
    let version = std::env::var("LAB_K8S").unwrap_or("1.34.3".to_owned());
    let roles = ["worker", "control-plane"];
    let named: Vec<_> = roles.into_iter().filter(|role| words.iter().any(|word| word == role)).collect();
    println!(
        "| Node | MB/s in all | Recipe, s | With parallel pulls, s | Agent, s | Gain | Over parallel pulls | Peak MB |"
    );
    println!("{}|", "| --- ".repeat(8));
    for role in if named.is_empty() { &roles[..] } else { &named } {
        for total in [125, 25] {
            compare(&version, role, total, runs);
        }
    }
}

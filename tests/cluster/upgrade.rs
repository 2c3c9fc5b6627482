//! Upgrades from one minor version to the next.

use std::thread::sleep;

use crate::control_plane::command_line;
use crate::crashes::tear;
use crate::init::first_node;
use crate::lab::{Cluster, Node, assert_has, project_file, seconds, until};
use crate::managed::running_config;
use crate::safety::{join, kubelet_layer};
use crate::versions::{NEW, OLD, SKIP, stage};
use crate::{Scenario, scenario, seed};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario("own-upgrade-one", one_node),
        scenario("own-upgrade-cluster", whole_cluster),
        scenario("own-upgrade-voter-fails", voter_fails),
        scenario("own-upgrade-sweep", sweep),
        scenario("plain-upgrade-keeps-the-kubelet-layer", plain_upgrade),
    ]
}

fn upgrade() -> String {
    format!("kubeadm-agent upgrade v{NEW} {SKIP}")
}

/// Each node gets values of its own.
fn add_layers(node: &Node, number: u32) {
    kubelet_layer(node, &format!("maxPods: 7{number}"));
    if node.name.starts_with("cp") {
        let api_server = format!("{{enable-admission-plugins: PodNodeSelector, event-ttl: {number}h}}");
        node.layer("args", &format!("extraArgs: {{apiServer: {api_server}, etcd: {{snapshot-count: 500{number}}}}}"));
    }
}

#[track_caller]
fn assert_upgraded(node: &Node, number: u32) {
    assert_eq!(node.object()["status"]["nodeInfo"]["kubeletVersion"], format!("v{NEW}"));
    assert_eq!(running_config(node)["maxPods"], 70 + number);
    if node.name.starts_with("cp") {
        assert_has(&node.sh("curl -sk https://127.0.0.1:6443/version"), &[NEW]);
        assert_eq!(node.sh(&format!("grep -l ':v{NEW}' /etc/kubernetes/manifests/* | wc -l")), "3\n");
        let ttl = format!("--event-ttl={number}h");
        assert_has(&command_line(node, "kube-apiserver"), &["plugins=NodeRestriction,PodNodeSelector", &ttl]);
        assert_has(&command_line(node, "etcd"), &[&format!("--snapshot-count=500{number}")]);
    }
    assert_has(&node.cluster.kubectl("get cm -nkube-system kubeadm-config -oyaml"), &[&format!("Version: v{NEW}")]);
    assert_eq!(node.sh("kubeadm-agent plan --exit-code"), "no changes\n");
}

#[track_caller]
pub fn assert_refused(node: &Node, command: &str, words: &[&str]) {
    let (code, output) = node.try_sh(command);
    assert_has(&output, words);
    assert_ne!(code, 0);
}

fn one_node(cluster: &Cluster) {
    let mut node = first_node(cluster);
    add_layers(&node, 1);
    node.put("/root/patches/kube-scheduler.yaml", "metadata: {annotations: {patched: by-the-user}}");
    node.command += " --patches /root/patches";
    join(&node);
    node.sh("rm -r /root/patches");
    stage(&node);

    // Only an upgrade starts the new kubelet, since that restarts the control plane.
    let kubelet = node.pid_of("kubelet");
    kubelet_layer(&node, "maxPods: 60");
    for command in ["kubeadm-agent plan", "kubeadm-agent apply"] {
        assert_refused(&node, command, &["VersionSkew", &format!("kubeadm-agent upgrade v{NEW}")]);
    }
    add_layers(&node, 1);
    node.sh("kubeadm upgrade node phase kubelet-config");
    until("the repair", 0.5, || node.status()["conditions"].to_string().contains("Repaired").then_some(()));
    assert_has(&node.read("/var/lib/kubelet/config.yaml"), &["maxPods: 71"]);
    assert_eq!(node.pid_of("kubelet"), kubelet);

    cluster.kubectl(r#"run tenant --image=registry.k8s.io/pause:lab --overrides='{"spec": {"nodeName": "cp1"}}'"#);
    assert_refused(&node, &upgrade(), &["NodeNotDrained", "default/tenant"]);
    cluster.kubectl("delete pod tenant --force");

    node.layer("bad", "extraArgs: {scheduler: {v: loud}}");
    node.sh("mkdir /root/no-patches");
    assert_refused(&node, &(upgrade() + " --patches /root/no-patches"), &["RestartFailed", "kube-scheduler", "loud"]);
    assert_has(&node.sh("curl -sk https://127.0.0.1:6443/version"), &[OLD]);
    node.sh("rm /etc/kubeadm-agent/conf.d/bad.yaml");

    let certificate = node.read("/etc/kubernetes/pki/apiserver.crt");
    node.sh(&upgrade());
    // The new kubelet makes each static pod anew, which has to be over by now.
    let processes = || ["etcd", "kube-apiserver"].map(|program| command_line(&node, program));
    let at_the_end = processes();
    sleep(seconds(6.0));
    assert_eq!(processes(), at_the_end);
    assert!(!node.sh("cat /etc/kubernetes/manifests/*; systemctl list-timers").contains("kubeadm-agent"));
    assert_upgraded(&node, 1);
    assert_has(&node.read("/etc/kubernetes/manifests/kube-scheduler.yaml"), &["by-the-user"]);
    assert_ne!(node.read("/etc/kubernetes/pki/apiserver.crt"), certificate);

    let server = command_line(&node, "kube-apiserver");
    node.sh(&upgrade());
    assert_eq!(command_line(&node, "kube-apiserver"), server);
}

/// All four are told at once, while a client writes.
fn whole_cluster(cluster: &Cluster) {
    let nodes = [1, 2, 3, 4].map(|number| {
        let node = match number {
            1 => first_node(cluster),
            4 => cluster.worker(),
            _ => cluster.control_plane(&format!("cp{number}")),
        };
        add_layers(&node, number);
        join(&node);
        stage(&node);
        node
    });
    let worker = &nodes[3];
    assert_refused(worker, &upgrade(), &["VersionSkew", "upgrade the control planes first"]);

    worker.put("/root/admin.pem", cluster.sh("awk '/client-/ {print $2}' $KUBECONFIG | base64 -d"));
    worker.put("/root/writer.py", project_file("tests/lab/writer.py"));
    worker.sh("systemd-run -u writer -p StandardOutput=file:/root/writes python3 /root/writer.py");
    std::thread::scope(|scope| nodes.iter().for_each(|node| _ = scope.spawn(|| node.sh(&upgrade()))));
    worker.sh("touch /run/stop; while systemctl -q is-active writer; do sleep 0.2; done");

    nodes.iter().zip(1..).for_each(|(node, number)| assert_upgraded(node, number));
    let (writes, stored) = (worker.read("/root/writes"), cluster.kubectl("get cm -oname"));
    let is_stored = |line: &str| stored.contains(&format!("/{}\n", line.split(' ').next().unwrap()));
    let missed: Vec<_> = writes.lines().filter(|line| !line.contains("acknowledged") || !is_stored(line)).collect();
    println!("       {} writes", writes.lines().count());
    assert!(missed.is_empty() && writes.lines().count() > 100, "{missed:?}");
    cluster.lab.run(&["etcdctl", "endpoint", "health", "--cluster"]);
}

/// Another voter fails just after the new kubelet has started. Then the service dies, and then the run's time is up.
fn voter_fails(cluster: &Cluster) {
    let node = &first_node(cluster);
    add_layers(node, 1);
    join(node);
    let others = ["cp2", "cp3"].map(|name| cluster.control_plane(name));
    others.iter().for_each(join);
    stage(node);
    node.call(&upgrade());
    let is_active = |unit: &str| (node.try_sh(&format!("systemctl -q is-active {unit}")).0 == 0).then_some(());
    until("the hand-over", 0.2, || is_active("kubeadm-agent-holds-kubelet.timer"));
    cluster.lab.run(&["kill", "cp3"]);
    let oldest_etcd = || node.sh("pgrep -ox etcd");
    let etcd = oldest_etcd();
    node.await_cause("EtcdUnhealthy", &["cp3"]);

    node.layer("deadline", "retry: {deadline: 1s}");
    node.sh("systemctl kill -s KILL kubeadm-agent");
    assert_eq!(node.exit_code(), 4);
    assert_has(&node.log(), &["stays stopped"]);
    node.sh("rm /etc/kubeadm-agent/conf.d/deadline.yaml");
    until("the guard", 2.0, || is_active("kubeadm-agent-holds-kubelet.service"));
    sleep(seconds(5.0));
    assert_eq!((oldest_etcd(), is_active("kubelet")), (etcd, None));
    cluster.kubectl("create cm written-meanwhile");

    // The voter is back, but it is another node's turn.
    const LEASE: &str = "lease -nkube-system kubeadm-agent-control-plane";
    let spec = r#"{\"spec\":{\"holderIdentity\":\"cp2\",\"renewTime\":\"$(date -u +%FT%T.%6NZ)\"}}"#;
    cluster.kubectl(&format!("patch {LEASE} --type merge -p \"{spec}\""));
    cluster.lab.run(&["start", "cp3"]);
    node.layer("later", "extraArgs: {kubelet: {event-burst: 77}}");
    until("the voter", 1.0, || node.try_sh("kubeadm-agent plan").1.contains("AwaitingTurn").then_some(()));
    let (code, refusal) = node.try_sh("kubeadm-agent apply");
    assert_has(&refusal, &["AwaitingTurn", "left the new kubelet stopped"]);
    sleep(seconds(5.0));
    assert_eq!((code, is_active("kubelet")), (4, None));
    node.layer("later", "extraArgs: {scheduler: {v: 3}}\nretry: {deadline: 2s}");
    assert_has(&node.try_sh("kubeadm-agent apply").1, &["left the new kubelet stopped"]);
    node.sh("rm /etc/kubeadm-agent/conf.d/later.yaml");

    cluster.kubectl(&format!("delete {LEASE}"));
    until("the kubelet", 1.0, || is_active("kubelet"));
    node.sh(&upgrade());
    assert_upgraded(node, 1);
    // A run that ends meanwhile leaves the Lease to the restart that the guard has set off.
    let lease: serde_json::Value = serde_json::from_str(&cluster.kubectl(&format!("get {LEASE} -ojson"))).unwrap();
    let second = |time: &serde_json::Value| time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
    let spec = &lease["spec"];
    let lasts = if spec["holderIdentity"] == "cp1" { spec["leaseDurationSeconds"].as_i64().unwrap() } else { 0 };
    let started = second(&lease["metadata"]["annotations"]["kubeadm-agent/kubelet-started"]);
    assert!(second(&spec["renewTime"]) + lasts >= started + 120, "{lease}");
    assert!(!node.sh("systemctl list-units --all").contains("kubeadm-agent-holds"));
}

fn plain_upgrade(cluster: &Cluster) {
    let node = cluster.worker();
    kubelet_layer(&node, "maxPods: 70");
    join(&node);
    node.sh(&format!("kubeadm upgrade node {SKIP} && systemctl restart kubelet"));
    until("the repair", 0.5, || (node.try_sh("kubeadm-agent plan").1 == "no changes\n").then_some(()));
    assert_eq!(running_config(&node)["maxPods"], 70);
}

/// Phases in their order, each with the seconds for which it lasts.
pub type Phases = [(&'static str, f64)];
const PHASES: &Phases = &[
    ("download", 0.5),
    ("control-plane", 1.0),
    ("control-plane", 11.0),
    ("upgrade", 0.5),
    ("kubelet-start", 0.1),
    ("kubelet", 1.5),
    ("kubelet", 11.0),
    ("verify", 1.0),
];

/// Pulls the plug at a random instant in some of the phases, also while the command is being resumed, and waits for
/// its end. Gives how often.
pub fn cut_until_done(node: &Node, command: &str, phases: &Phases, most: u64, random: &mut fastrand::Rng) -> u64 {
    let (before, mut cuts) = (node.status()["runId"].clone(), 0);
    let mut chosen = random.choose_multiple(0..phases.len(), most as usize);
    chosen.sort_unstable();
    node.call(command);
    let run = until("the run", 0.01, || Some(node.status()["runId"].clone()).filter(|run| *run != before));
    let has_ended = || ["Succeeded", "Failed"].iter().any(|state| node.status()["state"] == *state);
    for (phase, lasts) in chosen.into_iter().map(|at| phases[at]) {
        until(phase, 0.005, || (node.status()["phase"] == phase || has_ended()).then_some(()));
        let instant = seconds(random.f64() * lasts);
        sleep(instant);
        if has_ended() {
            break;
        }
        println!("       plug pulled {instant:.1?} after the start of {phase}, in {}", node.status()["phase"]);
        // kubeadm writes these in place and does not sync them.
        let is_kubeadms =
            node.try_sh("pgrep -x kubeadm").0 == 0 && node.has("/var/lib/kubeadm-agent/scratch/kubelet.json");
        node.power_cycle(|| {
            if is_kubeadms && node.on_disk("/var/lib/kubeadm-agent/scratch/kubelet.json").exists() {
                tear(&node.on_disk("/var/lib/kubelet/config.yaml"), random.f64());
            }
        });
        node.await_file("/run/kubeadm-agent/status.json");
        cuts += 1;
    }
    node.call("kubeadm-agent wait");
    assert_eq!((node.exit_code(), &node.status()["runId"]), (0, &run));
    cuts
}

pub fn sweep_size(usual: u64) -> u64 {
    std::env::var("LAB_SWEEP").map_or(usual, |cuts| cuts.parse().unwrap())
}

#[track_caller]
pub fn assert_etcd_whole(cluster: &Cluster) {
    cluster.lab.run(&["etcdctl", "endpoint", "health", "--cluster"]);
    cluster.kubectl("get cm written-before");
}

fn sweep(cluster: &Cluster) {
    let (mut random, mut left) = (fastrand::Rng::with_seed(seed()), sweep_size(2));
    while left > 0 {
        let node = first_node(cluster);
        add_layers(&node, 1);
        join(&node);
        cluster.kubectl("create cm written-before");
        stage(&node);
        left -= cut_until_done(&node, &upgrade(), PHASES, left.min(4), &mut random);
        assert_upgraded(&node, 1);
        assert_etcd_whole(cluster);
    }
}

//! Processes killed and plugs pulled.

use std::path::{Path, PathBuf};
use std::thread::sleep;

use crate::lab::{Cluster, Node, SENTINEL, agent, assert_has, seconds, until};
use crate::{Scenario, scenario, seed};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario("killed-callers", killed_callers),
        scenario("killed-kubeadm", |cluster| killed_after_the_kubelet_starts(cluster, "pkill -KILL -x kubeadm")),
        scenario("killed-agent", |cluster| {
            killed_after_the_kubelet_starts(cluster, "systemctl kill -s KILL --kill-whom=main kubeadm-agent")
        }),
        scenario("replaced-binary", replaced_binary),
        scenario("hooks-across-a-reboot", hooks_across_a_reboot),
        scenario("sweep-worker", |cluster| sweep(3, 1.5, || cluster.worker())),
        scenario("cp-sweep", control_plane_sweep),
        scenario("init-sweep", |cluster| sweep(1, 12.0, || crate::init::first_node(cluster))),
    ]
}

fn killed_callers(cluster: &Cluster) {
    let node = cluster.worker();
    node.cut("refuse", 6443);
    node.begin();
    let run = node.await_cause("ApiUnreachable", &[])["runId"].clone();
    node.sh("pkill -KILL -f '^kubeadm-agent join'");
    node.begin();
    node.sh("systemctl stop kubeadm-agent");
    assert_has(&node.try_sh("kubeadm-agent wait").1, &["the agent is not running"]);
    node.forget_callers();
    node.begin();
    node.begin();
    node.mend();
    node.joined();
    assert_eq!((&node.status()["runId"], node.status()["attempt"].as_u64()), (&run, Some(1)));
}

/// By the time of the second attempt the token is dead, and the kubelet may or may not have its certificate.
fn killed_after_the_kubelet_starts(cluster: &Cluster, kill: &str) {
    let node = cluster.worker();
    node.put("/etc/systemd/system/kubelet.service.d/slow.conf", "[Service]\nExecStartPre=-pkill -STOP -x kubeadm\n");
    node.begin();
    node.await_file("/var/lib/kubelet/pki/kubelet-client-current.pem");
    node.sh(&format!("rm -r /etc/systemd/system/kubelet.service.d; systemctl daemon-reload; {kill}"));
    node.joined();
    assert_eq!(node.exit_code(), 0);
    assert!(node.status()["attempt"].as_u64() > Some(1) && !node.has("/etc/kubernetes/bootstrap-kubelet.conf"));
    let annotation = &node.object()["metadata"]["annotations"]["kubeadm.alpha.kubernetes.io/cri-socket"];
    assert_eq!(annotation.is_string(), cluster.lab.version.as_str() < "1.34");
}

fn replaced_binary(cluster: &Cluster) {
    let node = cluster.worker();
    let replace = || {
        node.put("/usr/local/bin/new", std::fs::read(agent()).unwrap());
        node.sh("cd /usr/local/bin; chmod 755 new; mv new kubeadm-agent; systemctl restart kubeadm-agent");
    };
    node.cut("refuse", 6443);
    node.begin();
    node.await_cause("ApiUnreachable", &[]);
    replace();
    node.mend();
    node.joined();
    assert_eq!(node.exit_code(), 0);
    let (kubelet, timeline) = (node.pid_of("kubelet"), node.status()["timeline"].clone());
    replace();
    node.sh("kubeadm-agent wait");
    assert_eq!((node.pid_of("kubelet"), &node.status()["timeline"]), (kubelet.clone(), &timeline));
    node.sh("kubeadm-agent uninstall");
    assert!(node.pid_of("kubelet") == kubelet && !node.has("/etc/systemd/system/kubeadm-agent.service"));
}

fn hooks_across_a_reboot(cluster: &Cluster) {
    let node = cluster.worker();
    let hook = |script: &str| format!("[{{command: [sh, -c, '{script}']}}]");
    let after = hook(&format!("test ! -e {SENTINEL} && echo after >> /var/hooks && test -e /var/go || sleep 100"));
    node.layer("hooks", &format!("hooks: {{before: {}, after: {after}}}", hook("echo before >> /var/hooks")));
    node.begin();
    until("the after hook", 0.1, || node.read("/var/hooks").contains("after").then_some(()));
    node.power_cycle(|| {
        std::fs::write(node.on_disk("/var/go"), "").unwrap();
        tear(&node.on_disk("/etc/kubeadm-agent/conf.d/hooks.yaml"), 0.0);
    });
    node.joined();
    assert_eq!(
        (node.read("/var/hooks").as_str(), node.status()["attempt"].as_u64()),
        ("before\nafter\nafter\n", Some(1))
    );
}

fn files_below(folder: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> =
        std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    entries.sort();
    entries
        .into_iter()
        .filter(|path| !path.is_symlink())
        .flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] })
        .collect()
}

pub fn tear(path: &Path, keep: f64) {
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.set_len((file.metadata().unwrap().len() as f64 * keep) as u64).unwrap();
}

/// Pulls the plug at a random instant within `window` seconds of the request, and tears a quarter of the files
/// that kubeadm and the kubelet have written, unless the agent had already made them durable.
fn pull_the_plug(node: &Node, window: f64, random: &mut fastrand::Rng) {
    node.begin();
    node.await_file("/var/lib/kubeadm-agent/state.json");
    let instant = random.f64() * window;
    sleep(seconds(instant));
    let mut torn = 0;
    node.power_cycle(|| {
        let is_durable = std::fs::read_to_string(node.on_disk("/var/lib/kubeadm-agent/state.json"))
            .unwrap()
            .contains("\"isFinished\": true");
        let folders = ["/etc/kubernetes", "/var/lib/kubelet/pki"].map(|folder| files_below(&node.on_disk(folder)));
        let kubelets =
            ["config.yaml", "kubeadm-flags.env"].map(|name| node.on_disk(&format!("/var/lib/kubelet/{name}")));
        for path in folders.concat().iter().chain(&kubelets).filter(|path| path.is_file() && !is_durable) {
            if random.u8(..4) == 0 {
                tear(path, if random.bool() { 0.0 } else { random.f64() });
                torn += 1;
            }
        }
    });
    println!("       {}: plug pulled after {instant:.2} s, {torn} files torn", node.name);
    node.joined();
}

fn runs(usual: u64) -> impl Iterator<Item = fastrand::Rng> {
    (0..crate::upgrade::sweep_size(usual)).map(|run| fastrand::Rng::with_seed(seed() * 1000 + run))
}

fn sweep<'a>(usual: u64, window: f64, node: impl Fn() -> Node<'a>) {
    runs(usual).for_each(|mut random| pull_the_plug(&node(), window, &mut random));
}

/// Each run joins a cluster of one, the worst case: once our member votes, the quorum needs it.
fn control_plane_sweep(cluster: &Cluster) {
    for mut random in runs(1) {
        let node = cluster.control_plane("cp2");
        pull_the_plug(&node, 10.0, &mut random);
        let members = cluster.members();
        assert!(members.len() == 2 && members.iter().all(|member| member["isLearner"] != true), "{members:?}");
        cluster.lab.run(&["etcdctl", "endpoint", "health", "--cluster"]);
        crate::members::discard_cp2(node);
    }
}

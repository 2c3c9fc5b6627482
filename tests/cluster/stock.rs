//! Nodes that start with nothing of Kubernetes, and nodes that pick their address.

use crate::kernel::run_pod;
use crate::lab::{CONFIG, Cluster, Lab, Node, SENTINEL, assert_has, project_file, until};
use crate::safety::kubelet_layer;
use crate::upgrade::assert_refused;
use crate::versions::{OLD, SKIP};
use crate::{Scenario, scenario};

const DOWNLOADS: &str = "/var/lib/kubeadm-agent/downloads";
const LAYER: &str = "/etc/kubeadm-agent/conf.d/10-stock.yaml";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario("own-stock-worker", worker),
        scenario("own-stock-control-plane", control_plane),
        scenario("own-stock-wrong-checksum", wrong_checksum),
        scenario("own-stock-power-cut", power_cut),
        scenario("own-stock-proxy", proxy),
        scenario("own-stock-upgrade", upgrade),
        scenario("own-stock-node-address", node_address),
        scenario("own-stock-containerd-2", containerd_2),
        scenario("vm-stock", vm),
    ]
}

fn start(cluster: &Cluster) {
    cluster.serve_downloads(125);
    cluster.up(|config| config);
}

fn stock_node<'a>(cluster: &'a Cluster, name: &str, role: &str, fields: &str) -> Node<'a> {
    let node = cluster.boot_stock(name, cluster.config(role), None);
    node.sh("! command -v kubeadm kubelet && ! systemctl cat kubelet && kubeadm-agent install");
    node.layer("kubernetes", &format!("kubernetes: {{{fields}}}"));
    node
}

fn named_version(cluster: &Cluster) -> String {
    format!("version: v{}", cluster.lab.version)
}

#[track_caller]
fn join(node: &Node) {
    node.begin();
    node.joined();
    assert_eq!(node.exit_code(), 0);
}

fn await_image(node: &Node, name: &str) {
    until(name, 0.2, || node.sh("ctr -n k8s.io images list -q").contains(name).then_some(()));
}

/// The bytes that the mirror has sent of a program.
fn sent(node: &Node, program: &str) -> u64 {
    let log = std::fs::read_to_string(node.folder().with_file_name("mirror.log")).unwrap();
    let lines = log.lines().filter(|line| line.ends_with(&format!("/{program}")));
    lines.map(|line| line.split(' ').nth(2).unwrap().parse::<u64>().unwrap()).sum()
}

fn worker(cluster: &Cluster) {
    start(cluster);
    let node = stock_node(cluster, "w1", "worker", "version: cluster");
    node.put(CONFIG, &node.config);
    node.sh(&format!("kubeadm-agent validate --config {CONFIG}"));
    assert_has(&node.sh(&format!("kubeadm-agent doctor --config {CONFIG}")), &["ok    downloads"]);
    assert!(!node.has(DOWNLOADS));
    join(&node);
    assert_eq!(node.object()["status"]["nodeInfo"]["kubeletVersion"], format!("v{}", cluster.lab.version));
    assert!(!node.has("/usr/local/bin/kubectl"));
    // No pod has asked for it.
    await_image(&node, "kube-proxy");
    let before = sent(&node, "kubeadm");
    node.power_cycle(|| ());
    node.await_file(SENTINEL);
    join(&node);
    assert_eq!(sent(&node, "kubeadm"), before);
    node.sh("kubeadm-agent doctor");
}

/// The second node gets all that it needs while there is no cluster to ask.
fn control_plane(cluster: &Cluster) {
    cluster.serve_downloads(125);
    let mut first = stock_node(cluster, "cp1", "init", &named_version(cluster));
    first.command = format!("kubeadm-agent init --upload-certs --config {CONFIG}");
    first.config = first.config.replace(&format!("kubernetesVersion: v{}\n", cluster.lab.version), "");
    first.begin();
    assert_eq!(first.exit_code(), 0);
    assert!(!first.read("/var/lib/kubeadm-agent/output.log").contains("from the internet"));
    cluster.kubectl("-nkube-system delete daemonset kube-proxy");
    cluster.watch_nodes();
    let node = stock_node(cluster, "cp2", "control-plane", &named_version(cluster));
    node.layer("address", "nodeAddress: {interface: eth0}");
    node.cut("refuse", 6443);
    node.begin();
    node.await_file("/usr/local/bin/kubectl");
    ["pause", "kube-apiserver", "kube-scheduler", "coredns"].iter().for_each(|name| await_image(&node, name));
    assert_eq!(node.status()["attempt"], 0);
    node.mend();
    node.joined();
}

fn wrong_checksum(cluster: &Cluster) {
    start(cluster);
    let wrong = "f".repeat(64);
    let node =
        stock_node(cluster, "w1", "worker", &format!("{}, sha256: {{kubelet: {wrong}}}", named_version(cluster)));
    node.begin();
    assert_eq!(node.exit_code(), 3);
    node.await_cause("ChecksumMismatch", &["kubernetes.sha256.kubelet", &wrong]);
    for path in ["/usr/local/bin/kubeadm", "/usr/local/bin/kubelet", "/etc/systemd/system/kubelet.service", SENTINEL] {
        assert!(!node.has(path), "{path}");
    }
    // The registry is out of reach too, which does not stop a worker.
    let pins = cluster.sh("cd /usr/bin; sha256sum kubeadm kubelet | awk '{printf \"%s: %s, \", $2, $1}'");
    let fields = format!("{}, mirror: 'http://10.77.0.1/release', sha256: {{{pins}}}", named_version(cluster));
    node.layer("kubernetes", &format!("kubernetes: {{{fields}}}"));
    node.sh("ctr -n k8s.io images list -q | xargs -r ctr -n k8s.io images remove");
    node.cut("refuse", 443);
    join(&node);
}

fn power_cut(cluster: &Cluster) {
    start(cluster);
    cluster.serve_downloads(10);
    let node = stock_node(cluster, "w1", "worker", &named_version(cluster));
    node.cut("refuse", 443);
    node.begin();
    node.await_cause("DownloadFailed", &["refused"]);
    node.mend();
    let megabytes = || node.sh(&format!("du -sm {DOWNLOADS} | cut -f1")).trim().parse::<u32>().unwrap();
    until("half of the download", 0.1, || (megabytes() > 70).then_some(()));
    node.power_cycle(|| {
        assert!(!node.on_disk("/usr/local/bin/kubeadm").exists());
        cluster.serve_downloads(125);
    });
    node.joined();
    let size: u64 = node.sh("stat -c%s /usr/local/bin/kubeadm").trim().parse().unwrap();
    assert!((1..size).contains(&sent(&node, "kubeadm")), "the download did not resume");
}

fn proxy(cluster: &Cluster) {
    start(cluster);
    let mut node = stock_node(cluster, "w1", "worker", &named_version(cluster));
    cluster.sh("echo 10.77.0.1 dl.k8s.io >> /etc/hosts; echo Port 8888 > /run/proxy.conf
        systemd-run tinyproxy -d -c /run/proxy.conf");
    node.command = format!("HTTPS_PROXY=http://10.77.0.11:8888 NO_PROXY=10.77.0.1 {}", node.command);
    node.cut("refuse", 443);
    join(&node);
    node.sh("/usr/local/bin/kubelet --version");
}

/// The cluster is new and the worker old. The first kubelet that it downloads is kept from starting.
fn upgrade(cluster: &Cluster) {
    start(cluster);
    let node = stock_node(cluster, "w1", "worker", &named_version(cluster));
    join(&node);
    let old = Lab { version: OLD.to_owned(), ..cluster.lab.clone() };
    old.run(&["build"]);
    old.run(&["stage", "w1"]);
    node.sh("mv /usr/bin/kubeadm /usr/bin/kubelet /usr/local/bin; systemctl restart kubelet");
    let (drop_in, command) =
        ("/etc/systemd/system/kubelet.service.d/old.conf", format!("kubeadm-agent upgrade {SKIP}"));
    node.put(drop_in, format!("[Service]\nExecStartPre=sh -c 'kubelet --version | grep {OLD}'\n"));
    node.sh("systemctl daemon-reload");
    assert_refused(&node, &command, &["RestartFailed", "the old kubelet is back"]);
    assert_has(&node.sh("kubelet --version; systemctl is-active kubelet"), &[OLD]);

    node.sh(&format!("rm {drop_in}; systemctl daemon-reload; {command}"));
    assert_eq!(node.object()["status"]["nodeInfo"]["kubeletVersion"], format!("v{}", cluster.lab.version));
    assert_has(&node.sh("kubeadm version"), &[&cluster.lab.version]);
}

fn node_address(cluster: &Cluster) {
    cluster.up(|config| config);
    for (fields, lacking, expected) in [
        ("interface: eth1", "on eth1", "10.88.0.5"),
        ("subnet: 'fd88::/64'", "fd88::/64", "fd88::5"),
        ("subnet: 'fd88::/64,10.88.0.0/24'", "fd88::/64", "fd88::5 10.88.0.5"),
    ] {
        let node = cluster.worker();
        node.layer("address", &format!("nodeAddress: {{{fields}}}"));
        node.begin();
        node.await_cause("AddressUnavailable", &[lacking]);
        node.sh("ip link add eth1 type veth peer name peer; ip link set eth1 up; ip link set peer up
            ip addr add 10.88.0.5/24 dev eth1; ip addr add fd88::5/64 dev eth1");
        node.joined();
        let internal = r#"-ojsonpath='{.status.addresses[?(@.type=="InternalIP")].address}'"#;
        assert_eq!(cluster.kubectl(&format!("get node {} {internal}", node.name)), expected);
        // An address that has gone is no order to drop the flag.
        node.sh("ip link del eth1; kubeadm-agent apply");
        assert_has(
            &node.read("/var/lib/kubelet/kubeadm-flags.env"),
            &[&format!("node-ip={}", expected.replace(' ', ","))],
        );
    }
}

/// Only a VM may load modules, so this shows just that containerd 2 takes the layer, with a config file or without.
fn containerd_2(cluster: &Cluster) {
    let lab = Lab { containerd: "2", ..cluster.lab.clone() };
    lab.run(&["build"]);
    let node = cluster.boot_in(&lab, "w1", String::new(), None, true);
    node.put(LAYER, project_file("layers/debian-ubuntu.yaml").split("  - path: /etc/modules").next().unwrap());
    let debians = std::fs::read(node.folder().join("../../base/etc/containerd/config.toml")).unwrap();
    node.put("/etc/containerd/config.toml", debians);
    for before in ["true", "rm /etc/containerd/config.toml /var/lib/kubeadm-agent/applied.json"] {
        let dump = node.sh(&format!("{before}; kubeadm-agent apply > /dev/null; containerd config dump"));
        assert_has(&dump, &["SystemdCgroup = true", "io.containerd.cri.v1.runtime"]);
        assert!(!dump.contains("/usr/lib/cni"), "{dump}");
    }
}

fn vm(cluster: &Cluster) {
    crate::kernel::build(cluster);
    start(cluster);
    let node = cluster.node("vm1", cluster.config("worker").replace("[SystemVerification]", "[]"));
    cluster.stock(&["strip", "vm1"]);
    // As a network add-on would.
    node.sh("mkdir -p /opt/cni; ln -s /usr/lib/cni /opt/cni/bin");
    node.put(LAYER, project_file("layers/debian-ubuntu.yaml"));
    node.layer("kubernetes", "kubernetes: {version: cluster}");
    kubelet_layer(&node, "cgroupDriver: systemd");
    join(&node);
    assert_has(&run_pod(&node), &["0::/kubepods.slice/"]);
    node.power_cycle(|| ());
    node.await_file(SENTINEL);
    assert_eq!(node.sh("sysctl -n net.ipv4.ip_forward net.bridge.bridge-nf-call-iptables"), "1\n1\n");
}

//! What only a node with a kernel of its own can show. `tests/lab/vm` boots it.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::lab::{Cluster, Node, PROJECT, agent, assert_has, until};
use crate::safety::kubelet_layer;
use crate::{Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario("vm-systemd-cgroups", systemd_cgroups),
        scenario("vm-cut-mid-join", cut_mid_join),
        scenario("vm-cut-after-success", cut_after_success),
        scenario("vm-swap", swap),
        scenario("vm-clock", clock),
        scenario("vm-demo", demo),
    ]
}

#[track_caller]
fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

pub fn build(cluster: &Cluster) {
    succeed(Command::new(format!("{PROJECT}/tests/lab/vm")).arg("build").env("LAB_K8S", &cluster.lab.version));
}

fn start(cluster: &Cluster) {
    build(cluster);
    cluster.up(|config| config);
}

/// With its own kernel, a node can pass all of kubeadm's checks.
fn worker<'a>(cluster: &'a Cluster, name: &str) -> Node<'a> {
    cluster.node(name, cluster.config("worker").replace("[SystemVerification]", "[]"))
}

/// Runs a pod on the node, and gives the cgroup of its container.
pub fn run_pod(node: &Node) -> String {
    let spec = json!({"spec": {"nodeName": node.name, "automountServiceAccountToken": false}});
    let command = "/bin/busybox sleep 86400";
    let (cluster, name) = (node.cluster, &node.name);
    cluster
        .kubectl(&format!("run {name} --image registry.k8s.io/pause:lab --overrides '{spec}' --command -- {command}"));
    until("a running pod", 1.0, || cluster.kubectl(&format!("get pod {name}")).contains("Running").then_some(()));
    node.sh(&format!("cat /proc/$(pgrep -xf '{command}')/cgroup"))
}

fn systemd_cgroups(cluster: &Cluster) {
    start(cluster);
    let node = worker(cluster, "vm1");
    kubelet_layer(&node, "cgroupDriver: systemd");
    node.layer(
        "containerd",
        r#"files:
  - path: /etc/containerd/config.toml
    restart: [containerd.service]
    content: |
      [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
      runtime_type = "io.containerd.runc.v2"
      options.SystemdCgroup = true"#,
    );
    node.begin();
    node.joined();
    assert_eq!(node.exit_code(), 0);
    assert_has(&run_pod(&node), &["0::/kubepods.slice/kubepods-besteffort.slice/", "/cri-containerd-", ".scope"]);
}

/// Keeps what nobody syncs in the page cache, however slow the run is.
fn hold_back_writes(node: &Node) {
    node.sh("sync; sysctl vm.dirty_writeback_centisecs=0 vm.dirty_ratio=60 vm.dirty_background_ratio=50");
}

/// Once before the kubelet has run, and once when it has its certificate. kubeadm is stopped there until the cut.
fn cut_mid_join(cluster: &Cluster) {
    start(cluster);
    for (name, before_the_kubelet, last_file) in [
        ("vm1", "false", "/var/lib/kubelet/config.yaml"),
        ("vm2", "true", "/var/lib/kubelet/pki/kubelet-client-current.pem"),
    ] {
        let node = worker(cluster, name);
        node.put(
            "/run/systemd/system/kubelet.service.d/hold.conf",
            format!("[Service]\nExecStartPre=-pkill -STOP -x kubeadm\nExecStartPre={before_the_kubelet}\n"),
        );
        node.sh("systemctl stop kubelet; systemctl daemon-reload");
        hold_back_writes(&node);
        node.layer("label", "extraArgs: {kubelet: {node-labels: tier=gpu}}");
        // Unmounting the probe's sandbox syncs the disk, so that has to be over before kubeadm writes.
        node.cut("refuse", 6443);
        node.begin();
        let has_probed = || node.try_sh("journalctl -u containerd | grep 'RemovePodSandbox.*returns'").0 == 0;
        until("the probe's end", 1.0, || has_probed().then_some(()));
        node.mend();
        node.await_file(last_file);
        node.power_cycle(|| ());
        node.joined();
        assert_has(&node.sh("journalctl -b -u kubeadm-agent"), &["restoring /etc/kubernetes/pki/ca.crt from its copy"]);
        assert!(node.status()["attempt"].as_u64() > Some(1));
        assert_eq!(node.object()["metadata"]["labels"]["tier"], "gpu");
    }
}

fn cut_after_success(cluster: &Cluster) {
    start(cluster);
    let node = worker(cluster, "vm1");
    let files = "cd /var/lib/kubelet; sha256sum config.yaml kubeadm-flags.env pki/* $(find /etc/kubernetes -type f)";
    hold_back_writes(&node);
    node.begin();
    assert_eq!(node.exit_code(), 0);
    let before = node.sh(files);
    node.sh("echo text > /var/unsynced");
    node.power_cycle(|| ());
    assert_eq!(node.sh("cat /var/unsynced 2> /dev/null || true"), "", "the page cache was not lost");
    node.await_success();
    assert_eq!((node.sh(files), node.status()["attempt"].as_u64()), (before, Some(1)));
    assert_eq!(node.object()["status"]["nodeInfo"]["bootID"], node.read("/proc/sys/kernel/random/boot_id").trim());
    run_pod(&node);
}

fn swap(cluster: &Cluster) {
    start(cluster);
    let node = worker(cluster, "vm1");
    // The kubelet's default, which the lab turns off for the sake of hosts with swap.
    kubelet_layer(&node, "failSwapOn: true");
    node.sh("mkswap --file --size 64M /swap; swapon /swap");
    node.begin();
    let status = node.await_cause("KubeletUnhealthy", &["swap on is not supported"]);
    assert_has(&status["warnings"].to_string(), &["Swap"]);
    node.sh("swapoff /swap");
    node.joined();
}

fn clock(cluster: &Cluster) {
    start(cluster);
    let node = worker(cluster, "vm1");
    let set_clock = |days: i64| node.sh(&format!("date -s @{}", jiff::Timestamp::now().as_second() + days * 86400));

    // By the wall clock, this deadline would be a month away.
    node.layer("deadline", "retry: {deadline: 60s}");
    node.cut("refuse", 6443);
    node.begin();
    node.await_cause("ApiUnreachable", &[]);
    set_clock(-30);
    assert_eq!(node.status()["state"], "Waiting", "the run ended before the step");
    assert_eq!(node.exit_code(), 4);

    node.sh("rm /etc/kubeadm-agent/conf.d/deadline.yaml");
    node.mend();
    node.begin();
    let run = node.await_cause("ClockSkew", &["behind"])["runId"].clone();
    // By the wall clock, the default deadline would now have passed. The API server's certificate lasts a year.
    set_clock(400);
    assert_eq!(node.await_cause("ClockSkew", &["ahead of"])["state"], "Waiting");
    set_clock(0);
    node.joined();
    assert_eq!((node.exit_code(), &node.status()["runId"]), (0, &run));
}

/// On slow cores an emulated control plane misses its probes and leases, and then restarts for ever.
fn be_patient(lab: &Path) {
    let edit = |file: &str, old: &str, new: &str| {
        let text = std::fs::read_to_string(lab.join(file)).unwrap();
        assert_has(&text, &[old]);
        std::fs::write(lab.join(file), text.replace(old, new)).unwrap();
    };
    let args = |args: &[(&str, &str)]| json!({"extraArgs": args.iter().map(|(name, value)| json!({"name": name, "value": value})).collect::<Vec<_>>()});
    let lease = [
        ("leader-elect-lease-duration", "20m"),
        ("leader-elect-renew-deadline", "10m"),
        ("leader-elect-retry-period", "20s"),
    ];
    let for_joins = [("controllers", "bootstrapsigner,csrapproving,csrsigning")];
    let (manager, scheduler) = (args(&[&lease[..], &for_joins].concat()), args(&lease));
    let etcd = args(&[("heartbeat-interval", "1000"), ("election-timeout", "10000"), ("unsafe-no-fsync", "true")]);
    let components = format!("controllerManager: {manager}\nscheduler: {scheduler}\netcd:");
    edit("configs/init.yaml", "etcd:", &components);
    edit("configs/init.yaml", "imageTag:", &format!("extraArgs: {}\n    imageTag:", etcd["extraArgs"]));
    let waits = "timeouts: {controlPlaneComponentHealthCheck: 10m, kubernetesAPICall: 5m}";
    edit("configs/init.yaml", "skipPhases:", &format!("{waits}\npatches: {{directory: /patches}}\nskipPhases:"));
    for (name, cpu) in
        [("etcd", "400m"), ("kube-apiserver", "1"), ("kube-controller-manager", "200m"), ("kube-scheduler", "100m")]
    {
        let container = json!({
            "name": name,
            "startupProbe": null,
            "livenessProbe": null,
            "readinessProbe": null,
            "env": [{"name": "GOGC", "value": "400"}, {"name": "GOMAXPROCS", "value": "1"}],
            "resources": {"requests": {"cpu": cpu}},
        });
        let patch = json!({"spec": {"containers": [container]}});
        let init = "  cmd_config init | cmd_init";
        edit("lab", init, &format!("  cmd_put cp1 /patches/{name}.json <<< '{patch}'\n{init}"));
    }
    // Two TLS handshakes a second are more than its API server can compute.
    edit("haproxy.cfg", "option httpchk GET /readyz", "");
    edit("haproxy.cfg", "check-ssl verify none inter 500ms", "inter 3s");
}

/// The README's first command as most people run it: on cgroup v2, under systemd, from a login session with sudo.
fn demo(cluster: &Cluster) {
    build(cluster);
    let lab = &cluster.lab;
    // The VM can download nothing, so it gets the built lab and the binary on a disk.
    let folder = lab.run(&["folder"]);
    let built = Path::new(folder.trim()).parent().unwrap();
    let disk = tempfile::tempdir_in(built).unwrap();
    let fill = r#"cp -al base base.done "k8s-$1" "$2"; mkdir "$2/tests"; cp -r "$3/tests/lab" "$2/tests"
        install -D "$4" "$2/target/release/kubeadm-agent""#;
    let mut shell = Command::new("sh");
    succeed(
        shell.current_dir(built).args(["-ec", fill, "sh", &lab.version]).arg(disk.path()).arg(PROJECT).arg(agent()),
    );
    be_patient(&disk.path().join("tests/lab"));
    lab.run(&["start", "vm1", disk.path().to_str().unwrap()]);
    // containerd's unit would have every controller switched on already.
    lab.run(&["exec", "vm1", "sh", "-ec", "systemctl stop kubelet containerd; mount /dev/vdb /mnt; chmod 755 /mnt"]);

    let session = r#"
        host() {
          grep -r '' /sys/fs/cgroup --include cgroup.subtree_control | sort
          find /sys/fs/cgroup /run/systemd/transient -name '*demo*'
          systemctl list-units --all --plain --no-legend '*.scope' '*.slice' | cut -d' ' -f1
          ip netns
        }
        cat /proc/self/cgroup
        before=$(host)
        LAB_DIR=/mnt LAB_K8S=$1 /mnt/tests/lab/demo --built
        diff <(echo "$before") <(host)"#;
    let output = lab.run(&["login", "vm1", "bash", "-lec", session, "bash", &lab.version]);
    assert_has(&output, &["0::/user.slice/user-1000.slice/session-", "has joined as a worker", "== Cleaning up"]);
}

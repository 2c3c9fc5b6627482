//! Ways for a worker to join, and to be refused.

use crate::lab::{CONFIG, Cluster, Node, SENTINEL, TOKEN, assert_has, project_file, until};
use crate::trials::{own_token, with_wrong_ca_hash};
use crate::{Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario("cloud-init-worker", cloud_init_worker),
        scenario("pasted-command", pasted_command),
        scenario("foreground", foreground),
        scenario("bad-config", bad_config),
        scenario("bad-kubelet-flag", bad_kubelet_flag),
        scenario("preflight-fails", preflight_fails),
        scenario("name-taken", name_taken),
        scenario("corrected-after-the-certificate", corrected_after_the_certificate),
        scenario("token-expires-midway", token_expires_midway),
        scenario("dead-backend", dead_backend),
        scenario("file-discovery", file_discovery),
        scenario("proxy", proxy),
        scenario("own-version-skew", version_skew),
        scenario("adoption", adoption),
        scenario("adoption-after-a-failure", adoption_after_a_failure),
        scenario("cloned-disk", cloned_disk),
        scenario("reset-and-join-again", reset_and_join_again),
    ]
}

fn ca_hash(cluster: &Cluster) -> String {
    cluster.config("worker").split_once("sha256:").unwrap().1[..64].to_owned()
}

/// One of the shipped examples, with the lab's values, and the one check that a lab node cannot pass turned off.
pub fn example(cluster: &Cluster, name: &str) -> String {
    let text = project_file(&format!("cloud-init/{name}.yaml")).replace("api.example.com", "10.77.0.1");
    let text = text.replace(&"f".repeat(64), &ca_hash(cluster)).replace(&"e".repeat(64), &format!("\"{:064}\"", 7));
    text.replace("join --config", "join --ignore-preflight-errors=SystemVerification --config")
}

pub fn assert_merged(node: &Node, taints: &[&str]) {
    let object = node.object();
    assert_eq!([&object["metadata"]["labels"]["pool"], &object["metadata"]["labels"]["tier"]], ["general", "gpu"]);
    assert_has(&object["spec"]["taints"].to_string(), taints);
    assert_eq!(object["status"]["capacity"]["pods"], "50");
}

fn cloud_init_worker(cluster: &Cluster) {
    let node = cluster.boot(&cluster.next_worker(), String::new(), Some(&example(cluster, "worker")), true);
    node.joined();
    assert_merged(&node, &["\"team\"", "\"gpu\"", "\"yes\""]);
    assert_has(&node.try_sh("cloud-init status --wait").1, &["status: done"]);
    assert_has(&node.read("/var/log/cloud-init-output.log"), &["Running: kubelet-start", "has joined as a worker"]);
    until("the status line", 0.2, || {
        node.sh("systemctl status kubeadm-agent").contains("Status: \"Succeeded").then_some(())
    });
    assert_has(&node.read("/dev/console"), &["kubeadm-agent: Succeeded"]);
    assert_eq!(node.try_sh("systemd-analyze verify /etc/systemd/system/kubeadm-agent.service"), (0, String::new()));
    assert_eq!(
        node.try_sh("grep -rl 0123456789abcdef /var/lib/kubeadm-agent /run/kubeadm-agent /etc/kubernetes").1,
        ""
    );
    assert_has(&node.sh("setpriv --reuid=1000 kubeadm-agent status"), &["Succeeded"]);

    node.power_cycle(|| ());
    node.await_success();
    assert_eq!(node.status()["attempt"], 1);
}

fn pasted_command(cluster: &Cluster) {
    let mut node = cluster.worker();
    let flags = format!("--token \"$(cat /root/token)\" --discovery-token-ca-cert-hash sha256:{}", ca_hash(cluster));
    node.put("/root/token", TOKEN);
    node.command =
        format!("kubeadm-agent join 10.77.0.1:6443 {flags} --ignore-preflight-errors SystemVerification -v 2");
    assert_has(&node.sh(&format!("{} --dry-run", node.command)), &["[dryrun]"]);
    assert!(!node.has("/etc/kubernetes/kubelet.conf") && !node.has("/var/lib/kubeadm-agent/state.json"));
    node.cut("drop", 6443);
    node.begin();
    node.await_cause("ApiUnreachable", &["10.77.0.1:6443", "TCP", "timed out"]);
    assert!(!node.sh("ps -eww -o args").contains(TOKEN));
    node.mend();
    node.joined();
}

fn foreground(cluster: &Cluster) {
    let node = cluster.boot(&cluster.next_worker(), cluster.config("worker"), None, true);
    node.begin();
    node.joined();
    assert_eq!(node.exit_code(), 0);
    assert_has(&node.log(), &["the service is not installed", "Succeeded"]);
    assert!(!node.sh("ps -e").contains("kubeadm-agent"));
}

fn bad_config(cluster: &Cluster) {
    let mut node = cluster.worker();
    let good = node.config.clone();
    for (config, fault) in
        [(String::new(), ":1:1: the file is empty"), (good.replace("token: ", "token: [\"x\" "), ":6:")]
    {
        node.config = config;
        node.begin();
        assert_eq!(node.exit_code(), 2);
        assert_eq!(node.await_cause("ConfigInvalid", &[CONFIG, fault])["state"], "Failed");
    }
    node.config = good;
    node.sh("mv /usr/bin/kubeadm /root");
    node.begin();
    assert_eq!(node.exit_code(), 2);
    assert_eq!(node.log().lines().count(), 3, "{}", node.log());
    assert!(
        node.log().contains("kubeadm is not on PATH") && !node.log().contains(TOKEN) && !node.has("/etc/kubernetes")
    );
    node.sh("mv /root/kubeadm /usr/bin; kubeadm-agent retry");
}

fn bad_kubelet_flag(cluster: &Cluster) {
    let node = cluster.worker();
    node.layer("flag", "extraArgs: {kubelet: [{name: no-such-flag, value: x}]}\nretry: {deadline: 20s}");
    node.begin();
    assert_eq!(node.await_cause("KubeletUnhealthy", &["unknown flag: --no-such-flag"])["state"], "Waiting");
    assert_eq!(node.exit_code(), 4);
    assert!(!node.has(SENTINEL) && !node.sh("ps -eo comm").lines().any(|name| name == "kubeadm"));
    assert_has(&node.try_sh("kubeadm-agent doctor").1, &["FAIL  kubelet: KubeletUnhealthy", "--no-such-flag"]);
    assert_has(
        &node.sh("tar -xzOf /var/lib/kubeadm-agent/bundle.tar.gz"),
        &["unknown flag: --no-such-flag", "\"state\": \"Failed\""],
    );
    node.forget_callers();
    node.sh("rm /etc/kubeadm-agent/conf.d/flag.yaml; kubeadm-agent retry");
    node.joined();
}

fn preflight_fails(cluster: &Cluster) {
    let node = cluster.worker();
    node.sh("echo 0 > /proc/sys/net/ipv4/ip_forward");
    node.begin();
    node.await_cause("PreflightFailed", &["ip_forward"]);
    assert_has(&node.try_sh("kubeadm-agent doctor").1, &["ok    API server", "FAIL  preflight", "ip_forward"]);
    assert_eq!((node.exit_code(), node.status()["attempt"].as_u64()), (3, Some(4)));
    node.sh("echo 1 > /proc/sys/net/ipv4/ip_forward; kubeadm-agent doctor");
    node.begin();
    node.joined();
}

/// The kubelet is healthy and has its certificate, but its flags keep it from registering.
fn corrected_after_the_certificate(cluster: &Cluster) {
    let node = cluster.worker();
    node.layer("flag", "extraArgs: {kubelet: {register-node: false}}");
    node.begin();
    node.await_cause("KubeletUnhealthy", &["not registered"]);
    node.sh("rm /etc/kubeadm-agent/conf.d/flag.yaml");
    node.sh(&format!("{} -v 1", node.command));
    node.joined();
}

fn name_taken(cluster: &Cluster) {
    let mut node = cluster.worker();
    node.command += " --node-name cp1";
    node.begin();
    node.await_cause("NodeNameTaken", &["cp1"]);
    assert!(!node.has("/etc/kubernetes"));
    node.command = node.command.replace(" --node-name cp1", "");
    node.begin();
    node.joined();
}

fn token_expires_midway(cluster: &Cluster) {
    let mut node = cluster.worker();
    let token = own_token(&node);
    cluster.sh(&format!("kubeadm token create {token}"));
    node.put("/etc/token", &token);
    // Holds the kubelet back until the token is gone.
    node.put("/etc/systemd/system/kubelet.service.d/hold.conf", "[Service]\nExecStartPre=test -e /run/go\n");
    node.command += " --token-file /etc/token";
    node.begin();
    node.await_file("/var/lib/kubelet/kubeadm-flags.env");
    cluster.sh(&format!("kubeadm token delete {token}"));
    // The API server remembers a good token for ten seconds.
    std::thread::sleep(crate::lab::seconds(11.0));
    node.sh("touch /run/go; systemctl restart kubelet");
    node.await_cause("TokenNotAccepted", &[&token[..6]]);
    node.put("/etc/token", format!("{TOKEN}\r\n"));
    node.joined();
}

fn dead_backend(cluster: &Cluster) {
    let node = cluster.worker();
    node.cut("flaky", 6443);
    node.begin();
    node.joined();
}

/// The file lies in /run, and so is gone after the reboot.
fn file_discovery(cluster: &Cluster) {
    let mut node = cluster.worker();
    node.put("/run/discovery.conf", cluster.kubectl("get cm -nkube-public cluster-info -ojsonpath={.data.kubeconfig}"));
    let (head, rest) = node.config.split_once("discovery:").unwrap();
    let tail = &rest[rest.find("nodeRegistration").unwrap()..];
    node.config = format!(
        "{head}discovery: {{file: {{kubeConfigPath: /run/discovery.conf}}, tlsBootstrapToken: {TOKEN}}}\n{tail}"
    );
    node.cut("refuse", 6443);
    node.begin();
    node.await_cause("ApiUnreachable", &["refused"]);
    node.power_cycle(|| {
        node.mend();
    });
    node.joined();
}

fn proxy(cluster: &Cluster) {
    let mut node = cluster.worker();
    let variable = "HTTPS_PROXY=http://user:proxy-password@10.77.0.11:8888";
    node.put("/etc/default/kubelet", variable);
    node.command = format!("{variable} {}", node.command);
    node.cut("refuse", 6443);
    node.begin();
    node.await_cause("ApiUnreachable", &["proxy 10.77.0.11:8888"]);
    cluster.sh("printf 'Port 8888\\nBasicAuth user proxy-password\\n' > /run/proxy.conf; systemd-run tinyproxy -d -c /run/proxy.conf");
    node.joined();
    assert!(
        !(node.log() + &node.sh("journalctl -u kubeadm-agent; cat /dev/console /run/kubeadm-agent/*"))
            .contains("proxy-password")
    );
}

fn version_skew(newest: &Cluster) {
    let old = Cluster::empty("skew", crate::OLDEST, newest.contender);
    old.up(|config| config);
    let node = old.worker();
    let kubeadm = node.folder().join(format!("../../k8s-{}/bin/kubeadm", crate::NEWEST));
    old.lab.feed(&["put", &node.name, "/usr/local/bin/kubeadm", "0755"], &std::fs::read(kubeadm).unwrap());
    node.begin();
    assert_eq!((node.exit_code(), &node.status()["reason"]), (3, &"VersionSkew".into()));
    assert_has(&node.try_sh("kubeadm-agent doctor").1, &["kubeadm is 1.34 and the cluster 1.31"]);
}

fn adoption(cluster: &Cluster) {
    let mut node = cluster.worker();
    let (agent, good) = (node.command.clone(), node.config.clone());
    node.command = agent.replace("kubeadm-agent", "kubeadm");
    node.begin();
    node.joined();
    assert_eq!(node.exit_code(), 0);
    node.layer("hook", "hooks: {before: [{command: [touch, /etc/kubernetes/touched]}]}");
    let look = || {
        node.sh(&format!(
            "rm -f {SENTINEL}; ls -lR --full-time /etc/kubernetes /var/lib/kubelet/*.* /var/lib/kubelet/pki"
        )) + &node.pid_of("kubelet")
    };
    let before = look();
    for (config, code) in [(with_wrong_ca_hash(&good), 3), (good.clone(), 0), (with_wrong_ca_hash(&good), 3)] {
        node.put(CONFIG, config);
        let (actual, output) = node.try_sh(&agent);
        assert_eq!((actual, node.has(SENTINEL)), (code, code == 0), "{output}");
        assert_has(&output, &[if code == 0 { "had already joined" } else { "AlreadyJoinedElsewhere" }]);
        assert_eq!(look(), before);
    }
    // The service may have seen the sentinel go, and be verifying the node again.
    until("the status of a joined node", 0.1, || (node.status()["state"] == "Succeeded").then_some(()));
}

fn adoption_after_a_failure(cluster: &Cluster) {
    let node = cluster.worker();
    node.layer("flag", "extraArgs: {kubelet: {no-such-flag: x}}\nretry: {deadline: 10s}");
    node.begin();
    node.await_cause("KubeletUnhealthy", &[]);
    assert_eq!(node.exit_code(), 4);
    node.sh(&format!("rm /etc/kubeadm-agent/conf.d/flag.yaml; kubeadm reset -f; kubeadm join --config {CONFIG}"));
    assert_has(&node.try_sh(&node.command).1, &["had already joined"]);
}

fn cloned_disk(cluster: &Cluster) {
    let node = cluster.worker();
    node.begin();
    node.joined();
    node.power_cycle(|| std::fs::write(node.on_disk("/etc/machine-id"), "c".repeat(32) + "\n").unwrap());
    until("a status", 0.1, || (node.status()["state"] == "Pending").then_some(()));
    node.begin();
    assert_eq!((node.exit_code(), node.has(SENTINEL)), (3, false));
    node.await_cause("AlreadyJoinedElsewhere", &["cloned"]);
}

fn reset_and_join_again(cluster: &Cluster) {
    let node = cluster.worker();
    node.begin();
    node.joined();
    node.sh(&format!("kubeadm reset -f; rm -f {SENTINEL}"));
    cluster.kubectl(&format!("delete node {}", node.name));
    node.begin();
    assert_eq!((node.exit_code(), node.status()["attempt"].as_u64()), (0, Some(1)));
    assert_eq!(node.object()["metadata"]["name"], *node.name);
}

//! No secret shows, nothing is lost, no success is false, and what plain kubeadm joins with is not refused.

use serde_json::json;

use crate::kernel::run_pod;
use crate::lab::{CONFIG, Cluster, Node, SENTINEL, TOKEN, assert_has, until};
use crate::trials::with_wrong_ca_hash;
use crate::{Scenario, scenario};

pub const KUBELET_LAYER: &str = "/etc/kubeadm-agent/conf.d/kubelet.yaml";
/// A port of the node's own on which nothing listens.
const CLOSED: &str = "127.0.0.1:9";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario("safe-signed-discovery-url", signed_discovery_url),
        scenario("safe-signed-config-url", signed_config_url),
        scenario("safe-hook-arguments", hook_arguments),
        scenario("safe-newer-layer-after-a-reboot", newer_layer_after_a_reboot),
        scenario("cp-safe-dropped-layer-keeps-the-cas", dropped_layer_keeps_the_cas),
        scenario("safe-baked-image", baked_image),
        scenario("safe-apply-all-or-nothing", apply_all_or_nothing),
        scenario("safe-new-machine-id", new_machine_id),
        scenario("safe-content-from-after-a-reboot", content_from_after_a_reboot),
        scenario("safe-token-in-a-managed-file", token_in_a_managed_file),
        scenario("safe-layer-beats-the-image", layer_beats_the_image),
        scenario("safe-repeated-hook", repeated_hook),
        scenario("safe-runtime-without-a-type", runtime_without_a_type),
        scenario("safe-stale-status", stale_status),
        scenario("safe-no-adoption-unchecked", no_adoption_unchecked),
        scenario("safe-rejoin-with-a-crashing-kubelet", rejoin_with_a_crashing_kubelet),
        scenario("safe-dead-kubelet-without-a-health-port", dead_kubelet_without_a_health_port),
        scenario("cp-safe-node-deleted", node_deleted),
        scenario("safe-commented-kubelet-flag", commented_kubelet_flag),
        scenario("cp-safe-etcd-with-an-http-port", etcd_with_an_http_port),
    ]
}

/// A document to append to a config. Unlike a layer in conf.d, it is gone from the node after a reboot.
pub fn agent_config(fields: &str) -> String {
    format!("---\napiVersion: kubeadm-agent/v1\nkind: AgentConfig\n{fields}\n")
}

pub fn kubelet_config(fields: &str) -> String {
    format!("---\napiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n{fields}\n")
}

pub fn kubelet_layer(node: &Node, fields: &str) {
    node.put(KUBELET_LAYER, kubelet_config(fields));
}

pub fn worker_with<'a>(cluster: &'a Cluster, fields: &str) -> Node<'a> {
    cluster.node(&cluster.next_worker(), cluster.config("worker") + &agent_config(fields))
}

#[track_caller]
pub fn join(node: &Node) {
    node.begin();
    assert_eq!((node.exit_code(), node.has(SENTINEL)), (0, true));
}

#[track_caller]
pub fn reboot(node: &Node) {
    node.power_cycle(|| ());
    node.await_success();
}

/// The sentinel of an earlier join is taken away, so that any found is this join's.
#[track_caller]
fn assert_fails(node: &Node) {
    node.sh(&format!("rm -f {SENTINEL}"));
    node.begin();
    assert!(node.exit_code() != 0 && !node.has(SENTINEL), "a false success");
}

#[track_caller]
fn assert_hidden(node: &Node, secrets: &[&str]) {
    let mut channels = vec![("the command's output", node.log())];
    channels.push(("the API", node.cluster.kubectl("get events,nodes -A -oyaml")));
    for script in [
        "cat /run/kubeadm-agent/* /var/lib/kubeadm-agent/output.log",
        "journalctl -au kubeadm-agent",
        "cat /dev/console",
        "ps -eww -o args",
    ] {
        channels.push((script, node.try_sh(script).1));
    }
    channels.push(("the bundle", node.sh("kubeadm-agent bundle -o /root/b.tgz; tar -xzOf /root/b.tgz")));
    for (channel, text) in &channels {
        let leak = text.lines().find(|line| secrets.iter().any(|secret| line.contains(secret)));
        assert_eq!(leak, None, "in {channel}");
    }
}

fn discovery_by_file(location: &str) -> String {
    let config = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "JoinConfiguration",
        "nodeRegistration": {"ignorePreflightErrors": ["SystemVerification"]},
        "discovery": {"file": {"kubeConfigPath": location}, "tlsBootstrapToken": TOKEN},
    });
    format!("{config}\n") + &agent_config("retry: {deadline: 8s}")
}

fn signed_discovery_url(cluster: &Cluster) {
    let mut node = cluster.worker();
    node.config = discovery_by_file(&format!("https://{CLOSED}/kubeconfig?X-Amz-Signature=discovery-signature"));
    assert_fails(&node);
    assert_has(&node.log(), &[CLOSED]);
    assert_hidden(&node, &["discovery-signature"]);
}

fn signed_config_url(cluster: &Cluster) {
    let mut node = cluster.worker();
    // Through a file, or the shell's own arguments would show it.
    node.put("/root/url", format!("https://me:url-password@{CLOSED}/config?sig=url-signature"));
    node.command = "kubeadm-agent join --config \"$(cat /root/url)\"".to_owned();
    node.begin();
    until("a failed download", 0.1, || (node.log() + &node.status().to_string()).contains(CLOSED).then_some(()));
    assert_hidden(&node, &["url-password", "url-signature"]);
}

fn hook_arguments(cluster: &Cluster) {
    let url = format!("https://{CLOSED}/x?sig=hook-signature");
    let arguments = ["--password=hook-password", "-H", "Authorization: Basic SE9PS0JBU0lD", &url, TOKEN];
    let command = json!([&["sh", "-c", "touch /root/ran"][..], &arguments].concat());
    let node = worker_with(cluster, &format!("hooks: {{after: [{{command: {command}}}]}}"));
    join(&node);
    assert!(node.has("/root/ran"));
    assert_hidden(&node, &["hook-password", "SE9PS0JBU0lD", "hook-signature", &TOKEN[7..]]);
    assert_eq!(node.try_sh(&format!("grep -rl {} /var/lib/kubeadm-agent", &TOKEN[7..])).1, "");
}

/// The layer lies in /run, so after the reboot only the agent's copy is left, which must be the latest.
fn newer_layer_after_a_reboot(cluster: &Cluster) {
    let mut node = cluster.worker();
    node.command += " --layer /run/keys.yaml";
    let keys = |text: &str| {
        let file = json!({"path": "/etc/keys.txt", "merge": "Replace", "sensitive": true, "content": text});
        node.put("/run/keys.yaml", agent_config(&format!("files: [{file}]")));
    };
    keys("old\n");
    join(&node);
    keys("new\n");
    node.sh("kubeadm-agent apply");
    reboot(&node);
    let (_, output) = node.try_sh("kubeadm-agent apply");
    assert_eq!(node.read("/etc/keys.txt"), "new\n", "{output}");
}

/// People scrub a layer that holds keys once the node has joined.
fn dropped_layer_keeps_the_cas(cluster: &Cluster) {
    let node = cluster.node("cp2", cluster.config("worker") + "controlPlane: {}\n");
    let paths = cluster.sh("ls /etc/kubernetes/pki/{{ca,front-proxy-ca,etcd/ca}.{crt,key},sa.{pub,key}}");
    let contents: Vec<_> = paths.lines().map(|path| (path, cluster.sh(&format!("cat {path}")))).collect();
    let file = |(path, text): &(_, _)| json!({"path": path, "merge": "Replace", "sensitive": true, "content": text});
    node.layer("cas", &format!("files: {}", json!(contents.iter().map(file).collect::<Vec<_>>())));
    join(&node);
    let (_, output) = node.try_sh("rm /etc/kubeadm-agent/conf.d/cas.yaml; kubeadm-agent apply");
    for (path, text) in contents {
        assert!(node.read(path) == text, "{path} has changed:\n{output}");
    }
}

/// The layer that the image was baked with is not on the node.
fn baked_image(cluster: &Cluster) {
    let node = cluster.worker();
    let layer = agent_config("files: [{path: /etc/gpu.env, content: GPU=1}]") + &kubelet_config("maxPods: 70");
    node.put("/run/gpu.yaml", layer);
    node.sh("mkdir /run/image; cd /run/image; kubeadm-agent apply --root /run/image --layer /run/gpu.yaml
             tar -c * | tar -xC / --keep-directory-symlink --no-overwrite-dir");
    node.power_cycle(|| ());
    join(&node);
    assert_has(&node.read("/etc/gpu.env"), &["GPU=1"]);
    assert_eq!(node.object()["status"]["capacity"]["pods"], "70");
}

/// The second of two files cannot be replaced, since it is a mount point.
fn apply_all_or_nothing(cluster: &Cluster) {
    let node = cluster.worker();
    join(&node);
    node.put(
        "/etc/systemd/system/app.service",
        "[Service]\nExecStartPre=sh -c 'cat /etc/app/a.env /etc/app/b.env > /run/app.saw'\nExecStart=sleep inf\n",
    );
    node.sh("mkdir /etc/app; echo V=1 | tee /etc/app/a.env /etc/app/b.env /root/b.env
             mount --bind /root/b.env /etc/app/b.env; systemctl start app");
    let files =
        ["a", "b"].map(|name| json!({"path": format!("/etc/app/{name}.env"), "content": "V=2", "restart": ["app"]}));
    node.layer("app", &format!("files: {}", json!(files)));
    let (code, output) = node.try_sh("kubeadm-agent apply");
    assert_has(&output, &["/etc/app/b.env"]);
    let value = if code == 0 { "V=2\n" } else { "V=1\n" };
    assert_eq!(node.sh("cat /etc/app/a.env /etc/app/b.env /run/app.saw"), value.repeat(4), "{output}");
}

/// The agent no longer trusts its state, which is no reason to undo what that state asked for.
fn new_machine_id(cluster: &Cluster) {
    let node = worker_with(cluster, "extraArgs: {kubelet: {max-pods: 50}}\nfiles: [{path: /etc/a.env, content: A=1}]");
    join(&node);
    node.power_cycle(|| std::fs::write(node.on_disk("/etc/machine-id"), "d".repeat(32) + "\n").unwrap());
    node.await_file("/run/kubeadm-agent/status.json");
    node.try_sh("systemctl reload kubeadm-agent; kubeadm-agent apply");
    assert_has(&node.sh("cat /etc/a.env /var/lib/kubelet/kubeadm-flags.env"), &["A=1", "--max-pods=50"]);
}

fn content_from_after_a_reboot(cluster: &Cluster) {
    let (path, source) = ("/etc/kubernetes/encryption.yaml", "/run/secrets/encryption.yaml");
    let file = json!({"path": path, "merge": "Replace", "contentFrom": source, "sensitive": true});
    let node = worker_with(cluster, &format!("files: [{file}]"));
    node.put(source, "a: b\n");
    join(&node);
    reboot(&node);
    kubelet_layer(&node, "maxPods: 50");
    node.sh("kubeadm-agent apply");
    join(&node);
    assert_eq!(node.read(path), "a: b\n");
}

/// The agent forgets the join token, but not by rewriting a file that was given it.
fn token_in_a_managed_file(cluster: &Cluster) {
    let node = worker_with(cluster, &format!("files: [{{path: /etc/a.env, content: T={TOKEN}, sensitive: true}}]"));
    join(&node);
    reboot(&node);
    node.try_sh("kubeadm-agent apply");
    assert_has(&node.read("/etc/a.env"), &[TOKEN]);
}

/// The kubelet's unit puts these flags after kubeadm's, where they would win.
fn layer_beats_the_image(cluster: &Cluster) {
    let node = cluster.worker();
    node.layer("pods", "extraArgs: {kubelet: {max-pods: 200}}");
    node.put("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--max-pods=30 --node-labels=image=yes\n");
    join(&node);
    let object = node.object();
    assert_eq!([&object["status"]["capacity"]["pods"], &object["metadata"]["labels"]["image"]], ["200", "yes"]);
}

fn repeated_hook(cluster: &Cluster) {
    let hook = "{command: [sh, -c, 'echo x >> /root/runs']}";
    let node = worker_with(cluster, &format!("hooks: {{before: [{hook}, {{command: ['true']}}, {hook}]}}"));
    join(&node);
    assert_eq!(node.read("/root/runs"), "x\nx\n");
}

/// A runc table with only options drops containerd 1's default runtime type. The Node is then Ready, and runs no pod.
fn runtime_without_a_type(cluster: &Cluster) {
    let node = cluster.worker();
    let content =
        "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.runc.options]\nSystemdCgroup = false\n";
    let file = json!({"path": "/etc/containerd/config.toml", "restart": ["containerd"], "content": content});
    node.layer("runtime", &format!("retry: {{deadline: 30s}}\nfiles: [{file}]"));
    node.begin();
    if node.exit_code() == 0 {
        run_pod(&node);
    } else {
        assert_has(&node.status().to_string(), &["runtime_type"]);
    }
}

/// status.json still says Succeeded, and cannot be written.
fn stale_status(cluster: &Cluster) {
    let mut node = cluster.worker();
    node.sh("mkdir -p /run/kubeadm-agent; mount -t tmpfs -o size=256k small /run/kubeadm-agent");
    join(&node);
    node.sh("kubeadm reset -f; cat /dev/zero > /run/kubeadm-agent/fill || true");
    node.config = with_wrong_ca_hash(&node.config);
    assert_fails(&node);
}

/// A node of this cluster is asked to join another, whose discovery file is not there yet.
fn no_adoption_unchecked(cluster: &Cluster) {
    let mut node = cluster.worker();
    node.put(CONFIG, &node.config);
    node.sh(&format!("kubeadm join --config {CONFIG}"));
    node.config = discovery_by_file("/etc/other-cluster/discovery.conf");
    assert_fails(&node);
    assert_has(&node.log(), &["/etc/other-cluster/discovery.conf"]);
}

/// Within one boot, so the old Node carries this boot's ID. The kubelet answers its health check before it dies.
fn rejoin_with_a_crashing_kubelet(cluster: &Cluster) {
    let node = cluster.worker();
    join(&node);
    node.sh("kubeadm reset -f");
    // kubeadm refuses the name of a Ready Node, and the cluster takes most of a minute to notice by itself.
    let silent = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    cluster.kubectl(&format!("patch node {} --subresource status -p '{silent}'", node.name));
    kubelet_layer(&node, "kubeReserved: {memory: 900Ti}");
    node.layer("deadline", "retry: {deadline: 30s}");
    assert_fails(&node);
    assert_has(&node.sh("journalctl -u kubelet"), &["invalid Node Allocatable configuration"]);
}

fn dead_kubelet_without_a_health_port(cluster: &Cluster) {
    let node = cluster.worker();
    kubelet_layer(&node, "healthzPort: 0");
    join(&node);
    node.sh("systemctl stop kubelet; rm /usr/bin/kubelet");
    node.layer("deadline", "retry: {deadline: 5s}");
    assert_fails(&node);
}

/// The kubelet registers again, but without the role label and the taint.
fn node_deleted(cluster: &Cluster) {
    let node = cluster.control_plane("cp2");
    join(&node);
    cluster.kubectl("delete node cp2");
    node.power_cycle(|| ());
    until("a new Node", 0.5, || cluster.kubectl("get nodes").contains("cp2").then_some(()));
    node.layer("deadline", "retry: {deadline: 40s}");
    node.begin();
    if node.exit_code() == 0 || node.has(SENTINEL) {
        assert_has(&cluster.kubectl("get nodes -lnode-role.kubernetes.io/control-plane"), &["cp2"]);
    } else {
        assert_has(&node.status().to_string(), &["label"]);
    }
}

fn commented_kubelet_flag(cluster: &Cluster) {
    let node = cluster.worker();
    node.put("/etc/default/kubelet", "#KUBELET_EXTRA_ARGS=--healthz-port=10299\n");
    join(&node);
}

/// etcd then serves only gRPC on its client port.
fn etcd_with_an_http_port(cluster: &Cluster) {
    let node = cluster.control_plane("cp2");
    node.layer("etcd", "extraArgs: {etcd: {listen-client-http-urls: 'https://127.0.0.1:2382'}}");
    join(&node);
    node.joined();
}

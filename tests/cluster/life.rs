//! A node's life after its first join: what is on the node counts for more than stored state, and every run ends.

use crate::lab::{CONFIG, Cluster, Node, SENTINEL, TOKEN, until};
use crate::members::remove_member;
use crate::safety::{KUBELET_LAYER, agent_config, join, kubelet_layer, reboot, worker_with};
use crate::trials::{own_token, stall_as_learner};
use crate::{Scenario, scenario};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario("life-reset", reset),
        scenario("life-reused-machine", reused_machine),
        scenario("life-no-repair-after-a-reset", no_repair_after_a_reset),
        scenario("life-joined-by-hand-meanwhile", joined_by_hand_meanwhile),
        scenario("life-deadline-of-a-second-join", deadline_of_a_second_join),
        scenario("life-layer-restarts-the-agent", layer_restarts_the_agent),
        scenario("life-full-disk-at-boot", full_disk_at_boot),
        scenario("life-fifo-among-the-layers", fifo_among_the_layers),
        scenario("life-empty-request-at-boot", empty_request_at_boot),
        scenario("cp-life-replaced-by-a-worker-join", replaced_by_a_worker_join),
        scenario("cp-life-worker-by-hand", worker_by_hand),
    ]
}

/// Waits until the running service has noticed.
fn reset_by_hand(node: &Node) {
    node.sh("kubeadm reset -f");
    let is_noticed = || !node.has(SENTINEL) && node.status()["state"] != "Succeeded";
    until("the end of Succeeded", 0.1, || is_noticed().then_some(()));
}

fn join_by_hand(node: &Node) {
    node.put("/root/by-hand.yaml", node.cluster.config("worker"));
    node.sh("kubeadm join --config /root/by-hand.yaml");
}

fn reset(cluster: &Cluster) {
    let node = cluster.worker();
    join(&node);
    reset_by_hand(&node);
    assert_ne!(node.try_sh("kubeadm-agent wait --timeout 1s").0, 0);
}

/// `kubeadm upgrade` reads the patches, so a stale one would bring the old setting back.
fn reused_machine(cluster: &Cluster) {
    let node = cluster.worker();
    let patches = || node.try_sh("grep -rls maxPods /var/lib/kubeadm-agent/patches").1;
    kubelet_layer(&node, "maxPods: 70");
    join(&node);
    assert_ne!(patches(), "");
    node.sh(&format!("kubeadm reset -f; rm {KUBELET_LAYER}"));
    cluster.kubectl(&format!("delete node {}", node.name));
    join(&node);
    assert_eq!(patches(), "");
}

fn no_repair_after_a_reset(cluster: &Cluster) {
    let manifest = "/etc/kubernetes/manifests/vip.yaml";
    let pod = "{apiVersion: v1, kind: Pod, metadata: {name: vip}, \
               spec: {hostNetwork: true, containers: [{name: vip, image: 'registry.k8s.io/pause:lab'}]}}";
    let file = format!("{{path: {manifest}, merge: Replace, content: {pod:?}}}");
    let node = worker_with(cluster, &format!("resolveConflicts: Overwrite\nfiles: [{file}]"));
    kubelet_layer(&node, "maxPods: 50");
    join(&node);
    // Shows that the watch is on.
    node.sh(&format!("rm {manifest}"));
    node.await_file(manifest);
    reset_by_hand(&node);
    assert_eq!([manifest, "/var/lib/kubelet/config.yaml"].map(|path| node.has(path)), [false; 2]);
}

/// The agent waits for a token that never comes, and someone joins the node with a good one.
fn joined_by_hand_meanwhile(cluster: &Cluster) {
    let mut node = cluster.worker();
    node.config = node.config.replace(TOKEN, &own_token(&node));
    node.begin();
    node.await_cause("TokenNotAccepted", &[]);
    join_by_hand(&node);
    assert_eq!((node.exit_code(), node.has(SENTINEL)), (0, true));
}

fn deadline_of_a_second_join(cluster: &Cluster) {
    let mut node = cluster.worker();
    join(&node);
    node.sh("systemctl stop kubelet");
    node.config += &agent_config("retry: {deadline: 5s}");
    node.begin();
    assert_eq!(node.exit_code(), 4);
}

/// The agent may obey or refuse, but not restart itself for ever.
fn layer_restarts_the_agent(cluster: &Cluster) {
    let file = r#"{path: /etc/systemd/system/kubeadm-agent.service.d/nice.conf, merge: Replace,
        content: "[Service]\nNice=1\n", restart: [kubeadm-agent.service]}"#;
    let node = worker_with(cluster, &format!("files: [{file}]"));
    node.begin();
    let code = until("the command's end", 0.3, || {
        let starts = node.sh("journalctl -u kubeadm-agent -ocat").matches("Started kubeadm-agent").count();
        assert!(starts <= 3, "the service has started {starts} times");
        node.ended()
    });
    assert_eq!(code == 0, node.has(SENTINEL));
    assert!(code == 0 || node.log().contains("kubeadm-agent.service"));
}

/// The state folder cannot be written while a joined node is verified again, and then can.
fn full_disk_at_boot(cluster: &Cluster) {
    let node = cluster.worker();
    join(&node);
    node.sh("systemctl stop kubeadm-agent; rm -rf /run/kubeadm-agent /run/cluster-api; state=/var/lib/kubeadm-agent
             cp -a $state /root/state; mount -t tmpfs -o size=512k,mode=700 small $state; cp -a /root/state/. $state
             cat /dev/zero > $state/fill || systemctl start --no-block kubeadm-agent");
    let has_tried = || node.has(SENTINEL) || node.sh("journalctl -u kubeadm-agent").contains("No space left");
    until("a success or a failed write", 0.2, || has_tried().then_some(()));
    node.sh("rm /var/lib/kubeadm-agent/fill");
    node.await_file(SENTINEL);
}

/// Opening it would block for ever.
fn fifo_among_the_layers(cluster: &Cluster) {
    let node = cluster.worker();
    join(&node);
    node.sh("mkdir -p /etc/kubeadm-agent/conf.d; mkfifo /etc/kubeadm-agent/conf.d/pipe");
    reboot(&node);
}

/// A second request was torn by the power cut. The run that was under way goes on.
fn empty_request_at_boot(cluster: &Cluster) {
    let node = cluster.worker();
    node.cut("refuse", 6443);
    node.begin();
    node.await_cause("ApiUnreachable", &[]);
    node.power_cycle(|| {
        std::fs::write(node.on_disk("/var/lib/kubeadm-agent/request.json"), "").unwrap();
        node.mend();
    });
    node.joined();
}

/// The worker's join is refused, or takes the learner away. The first caller never gets the second's success.
fn replaced_by_a_worker_join(cluster: &Cluster) {
    let node = cluster.control_plane("cp2");
    stall_as_learner(&node);
    node.await_cause("EtcdUnhealthy", &["2380"]);
    node.put(CONFIG, cluster.config("worker") + &agent_config("retry: {deadline: 90s}"));
    let (code, output) = node.try_sh(&format!("timeout 180 {}", node.command));
    assert_ne!(code, 124, "{output}");
    if code == 0 {
        assert_eq!((cluster.members().len(), node.has("/etc/kubernetes/manifests/etcd.yaml")), (1, false));
        assert_ne!(node.exit_code(), 0);
    } else {
        assert!(node.ended() != Some(0) && !node.has(SENTINEL), "{output}");
    }
}

/// The stored state still says control plane.
fn worker_by_hand(cluster: &Cluster) {
    let node = cluster.control_plane("cp2");
    join(&node);
    node.sh("kubeadm reset -f");
    if cluster.members().len() > 1 {
        remove_member(cluster, "10.77.0.12");
    }
    cluster.kubectl("delete node cp2");
    join_by_hand(&node);
    reboot(&node);
}

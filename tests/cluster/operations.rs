//! Reconfiguring, renewing, repairing and leaving.

use crate::control_plane::command_line;
use crate::init::first_node;
use crate::lab::{Cluster, Node, SENTINEL, assert_has, until};
use crate::safety::join;
use crate::upgrade::{assert_etcd_whole, assert_refused, cut_until_done, sweep_size};
use crate::versions::SKIP;
use crate::{Scenario, scenario, seed};

pub fn all() -> Vec<Scenario> {
    vec![
        scenario("init-reconfigure", reconfigure),
        scenario("init-apply-sweep", apply_sweep),
        scenario("own-renew", renew),
        scenario("cp-turns-and-leave", turns_and_leave),
        scenario("labels-and-taints", labels_and_taints),
        scenario("rejoin-repairs", rejoin_repairs),
        scenario("leave-a-worker", leave_a_worker),
    ]
}

fn kubeadm_layer(node: &Node, kind: &str, fields: &str) {
    let text = format!("apiVersion: kubeadm.k8s.io/v1beta4\nkind: {kind}\n{fields}\n");
    node.put(&format!("/etc/kubeadm-agent/conf.d/{kind}.yaml"), text);
}

fn audit_layer(node: &Node, level: &str) {
    let policy = format!("{{apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{{level: {level}}}]}}");
    node.layer("audit", &format!("files: [{{path: /etc/audit/policy.yaml, content: '{policy}'}}]"));
}

fn reconfigure(cluster: &Cluster) {
    let node = first_node(cluster);
    node.layer("args", "extraArgs: {scheduler: {v: 1}}");
    join(&node);
    assert_eq!(node.sh("kubeadm-agent plan --exit-code"), "no changes\n");
    let etcd = command_line(&node, "etcd");

    node.sh("rm /etc/kubeadm-agent/conf.d/args.yaml");
    audit_layer(&node, "None");
    let api_server = "apiServer:
  certSANs: [late.example]
  extraArgs: [{name: audit-policy-file, value: /etc/audit/policy.yaml}]
  extraEnvs: [{name: GOGC, value: '90'}]
  extraVolumes: [{name: audit, hostPath: /etc/audit, mountPath: /etc/audit, readOnly: true}]";
    kubeadm_layer(&node, "ClusterConfiguration", api_server);
    let (code, plan) = node.try_sh("kubeadm-agent plan --exit-code");
    assert_has(&plan, &["--audit-policy-file", "+late.example", "pod/kube-apiserver", "pod/kube-scheduler"]);
    assert_eq!(code, 6);
    node.sh("kubeadm-agent apply");
    let server = command_line(&node, "kube-apiserver");
    assert_has(&server, &["--audit-policy-file"]);
    assert_has(&node.sh("cat /proc/$(pgrep -x kube-apiserver)/environ"), &["GOGC=90"]);
    node.sh("curl -s --cacert /etc/kubernetes/pki/ca.crt --connect-to ::127.0.0.1: https://late.example:6443/readyz");
    assert!(!command_line(&node, "kube-scheduler").contains("--v=1"));
    assert_eq!(node.sh("kubeadm-agent plan --exit-code"), "no changes\n");

    audit_layer(&node, "Metadata");
    node.sh("kubeadm-agent apply");
    assert_ne!(command_line(&node, "kube-apiserver"), server);

    let server = command_line(&node, "kube-apiserver");
    audit_layer(&node, "Bogus");
    node.sh("systemctl stop kubelet");
    node.call("kubeadm-agent apply");
    until("the refusal", 0.2, || node.log().contains("nothing would start it again").then_some(()));
    assert_eq!(command_line(&node, "kube-apiserver"), server);
    node.sh("systemctl start kubelet");
    assert_eq!(node.exit_code(), 3);
    assert_has(&node.log(), &["RestartFailed", "kube-apiserver", "Bogus"]);
    assert_has(&node.read("/etc/audit/policy.yaml"), &["Metadata"]);
    assert_eq!(node.sh("curl -sk https://127.0.0.1:6443/readyz"), "ok");
    audit_layer(&node, "Metadata");
    assert_eq!(command_line(&node, "etcd"), etcd);

    // The cluster's config has never heard of the audit policy.
    node.sh(&format!("kubeadm upgrade node {SKIP} --etcd-upgrade=false --certificate-renewal=false"));
    until("the drift", 0.2, || node.status()["conditions"].to_string().contains("kube-apiserver.yaml").then_some(()));
    node.sh("kubeadm-agent apply");
    assert_has(&command_line(&node, "kube-apiserver"), &["--audit-policy-file"]);
    assert_eq!(node.sh("kubeadm-agent plan --exit-code"), "no changes\n");
}

fn apply_sweep(cluster: &Cluster) {
    let node = first_node(cluster);
    join(&node);
    cluster.kubectl("create cm written-before");
    let (mut random, mut left, mut number) = (fastrand::Rng::with_seed(seed()), sweep_size(1), 0);
    while left > 0 {
        number += 1;
        node.layer(
            "args",
            &format!("extraArgs: {{apiServer: {{event-ttl: {number}h}}, etcd: {{snapshot-count: 500{number}}}}}"),
        );
        left -= cut_until_done(
            &node,
            "kubeadm-agent apply",
            &[("control-plane", 1.0), ("control-plane", 12.0)],
            left.min(2),
            &mut random,
        );
        assert_has(&command_line(&node, "kube-apiserver"), &[&format!("--event-ttl={number}h")]);
        assert_has(&command_line(&node, "etcd"), &[&format!("--snapshot-count=500{number}")]);
        assert_eq!(node.sh("kubeadm-agent plan --exit-code"), "no changes\n");
        assert_etcd_whole(cluster);
    }
}

fn expiry(node: &Node, name: &str) -> Option<jiff::Timestamp> {
    let status = node.status();
    status["certificates"].as_array()?.iter().find(|own| own["name"] == name)?["notAfter"].as_str()?.parse().ok()
}

/// kubeadm dates a certificate back by five minutes, so the last tenth of these is their last 42 seconds.
fn renew(cluster: &Cluster) {
    cluster
        .up(|config| config.replace("controlPlaneEndpoint:", "certificateValidityPeriod: 120s\ncontrolPlaneEndpoint:"));
    let node = cluster.first();
    let await_renewal = |old: jiff::Timestamp| {
        let is_done = || node.status()["state"] == "Succeeded" && node.status()["command"] == "renew";
        let new = until("the renewal", 0.2, || expiry(&node, "apiserver").filter(|new| *new > old && is_done()));
        assert!(["admin.conf", "scheduler.conf", "etcd/peer"].iter().all(|name| expiry(&node, name) > Some(old)));
        new
    };
    let first = until("the expiry", 0.2, || expiry(&node, "apiserver"));
    let metrics = || node.read("/run/kubeadm-agent/kubeadm-agent.prom");
    until("the metric", 0.2, || metrics().contains("certificate_expiry_timestamp_seconds{").then_some(()));
    let second = await_renewal(first);
    node.power_cycle(|| until("the end of their life", 0.5, || (jiff::Timestamp::now() > second).then_some(())));
    let third = await_renewal(second);

    // Now they run out while the pods run, and the kubelet's with them.
    let scheduler = command_line(&node, "kube-scheduler");
    node.sh("systemctl stop kubeadm-agent");
    until("the end of their life", 0.5, || (jiff::Timestamp::now() > third).then_some(()));
    node.sh("cd /var/lib/kubelet/pki; own=$(readlink -f kubelet-client-current.pem); ca=/etc/kubernetes/pki/ca
        { openssl x509 -in $own -CA $ca.crt -CAkey $ca.key -days 0; openssl pkey -in $own; } > new; mv new $own
        sleep 1; systemctl start kubeadm-agent");
    await_renewal(third);
    assert_ne!(command_line(&node, "kube-scheduler"), scheduler);
    assert_has(&cluster.kubectl("get nodes"), &["cp1"]);
}

fn turns_and_leave(cluster: &Cluster) {
    let nodes = [cluster.first(), cluster.control_plane("cp2"), cluster.control_plane("cp3")];
    let [first, second, third] = &nodes;
    assert_refused(first, "kubeadm-agent leave", &["LastControlPlane"]);
    first.sh("mv /etc/kubernetes/manifests/kube-apiserver.yaml /root");
    // Or `leave` could take the Lease at the server's last moment, and have to let it run out.
    until("the API server's end", 0.2, || (first.try_sh("curl -skm5 https://127.0.0.1:6443").0 == 7).then_some(()));
    let (code, _) = first.try_sh("kubeadm-agent leave");
    first.sh("mv /root/kube-apiserver.yaml /etc/kubernetes/manifests");
    assert!(code != 0 && first.has("/var/lib/etcd/member") && first.has("/etc/kubernetes/pki/ca.key"));
    join(second);
    join(third);

    cluster.lab.run(&["kill", "cp3"]);
    second.layer("args", "extraArgs: {etcd: {snapshot-count: 5002}}");
    second.layer("deadline", "retry: {deadline: 15s}");
    let etcd = command_line(second, "etcd");
    assert_refused(second, "kubeadm-agent apply", &["EtcdUnhealthy", "cp3"]);
    assert_refused(second, "kubeadm-agent leave", &["QuorumAtRisk"]);
    second.sh("rm /etc/kubeadm-agent/conf.d/deadline.yaml");
    assert_eq!((command_line(second, "etcd"), cluster.members().len()), (etcd, 3));
    cluster.lab.run(&["start", "cp3"]);
    until("cp3's etcd", 1.0, || {
        cluster.lab.output(&["etcdctl", "endpoint", "health", "--cluster"], b"").status.success().then_some(())
    });

    third.layer("args", "extraArgs: {etcd: {snapshot-count: 5003}}");
    [second, third].iter().for_each(|node| _ = node.call("kubeadm-agent apply"));
    assert_eq!([second.exit_code(), third.exit_code()], [0, 0]);
    assert_has(&(second.log() + &third.log()), &["holds the Lease"]);
    assert_has(&command_line(third, "etcd"), &["--snapshot-count=5003"]);

    third.sh("kubeadm-agent leave");
    assert!(cluster.members().iter().all(|member| member["name"] != "cp3"));
    assert!(!cluster.kubectl("get nodes").contains("cp3"));
    assert!(!third.has("/var/lib/etcd/member") && !third.has("/etc/kubernetes/pki/ca.key"));
    third.begin();
    third.joined();
}

fn labels_and_taints(cluster: &Cluster) {
    let node = cluster.worker();
    node.layer("labels", "extraArgs: {kubelet: {node-labels: 'a=1,b=1'}}");
    join(&node);
    cluster.kubectl(&format!("label node {} theirs=1", node.name));
    node.layer("labels", "extraArgs: {kubelet: {node-labels: 'a=2'}}");
    kubeadm_layer(&node, "JoinConfiguration", "nodeRegistration: {taints: [{key: t, value: x, effect: NoSchedule}]}");
    assert_has(&node.sh("kubeadm-agent plan"), &[&format!("kubectl taint node {}", node.name), "t=x:NoSchedule"]);
    node.sh("kubeadm-agent apply");
    let labels = node.object()["metadata"]["labels"].take();
    assert_eq!((&labels["a"], labels.get("b"), &labels["theirs"]), (&"2".into(), None, &"1".into()));

    cluster.kubectl(&format!("delete node {}", node.name));
    join(&node);
    let object = node.object();
    assert_eq!(object["metadata"]["labels"]["a"], "2");
    assert_has(&object["spec"]["taints"].to_string(), &[r#""key":"t""#]);
}

fn rejoin_repairs(cluster: &Cluster) {
    let node = cluster.worker();
    join(&node);
    node.put("/var/lib/kubelet/witness", "");
    node.sh("rm /var/lib/kubelet/pki/kubelet-client*; systemctl restart kubelet");
    join(&node);
    assert!(node.has("/var/lib/kubelet/pki/kubelet-client-current.pem") && node.has("/var/lib/kubelet/witness"));
    assert!(!node.has("/etc/kubernetes/bootstrap-kubelet.conf"));

    cluster.kubectl(&format!("delete node {}", node.name));
    let kubelet = node.pid_of("kubelet");
    node.sh("systemctl restart kubeadm-agent; sleep 3");
    assert_eq!(node.pid_of("kubelet"), kubelet);
    join(&node);
    assert_eq!(node.object()["metadata"]["name"], *node.name);
}

fn leave_a_worker(cluster: &Cluster) {
    let node = cluster.worker();
    join(&node);
    assert_has(&node.sh("kubeadm-agent leave 2>&1"), &[&format!("kubectl delete node {}", node.name)]);
    assert!(
        ![SENTINEL, "/etc/kubernetes/kubelet.conf", "/var/lib/kubeadm-agent/state.json"]
            .iter()
            .any(|path| node.has(path))
    );
    cluster.kubectl(&format!("delete node {}", node.name));
    node.power_cycle(|| ());
    join(&node);
}

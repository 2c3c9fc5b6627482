//! Control-plane joins, and what they may and may not do to etcd.

use std::thread::sleep;

use crate::crashes::tear;
use crate::lab::{Cluster, Node, SENTINEL, assert_has, seconds, until};
use crate::members::{member_at, remove_member};
use crate::trials::{stall_as_learner, with_cas_on_disk};
use crate::upgrade::assert_refused;
use crate::{Scenario, scenario};

const ETCD_MANIFEST: &str = "/etc/kubernetes/manifests/etcd.yaml";

pub fn all() -> Vec<Scenario> {
    vec![
        scenario("own-like-cluster-api", like_cluster_api),
        scenario("cp-learners", learners),
        scenario("cp-no-peer-answers", no_peer_answers),
        scenario("cp-voter-cannot-start", voter_cannot_start),
        scenario("own-merged-args", merged_args),
        scenario("cp-bad-apiserver-flag", bad_apiserver_flag),
        scenario("cp-late-and-wrong-inputs", late_and_wrong_inputs),
        scenario("cp-dead-voter", dead_voter),
        scenario("cp-pod-cannot-start", pod_cannot_start),
        scenario("own-external-etcd", external_etcd),
        scenario("own-ipv6", ipv6),
    ]
}

pub fn command_line(node: &Node, program: &str) -> String {
    until(program, 0.5, || Some(node.try_sh(&format!("pgrep -af '^{program} '"))).filter(|(code, _)| *code == 0)).1
}

/// CAs on disk, a kube-vip manifest in place, and the kubelet in local mode. The power fails before cloud-init's
/// files have reached the disk.
fn like_cluster_api(cluster: &Cluster) {
    cluster.up(|config| {
        config.replace(
            "controlPlaneEndpoint:",
            "featureGates: {ControlPlaneKubeletLocalMode: true}\ncontrolPlaneEndpoint:",
        )
    });
    let node = with_cas_on_disk(cluster);
    let kube_vip = "apiVersion: v1\nkind: Pod\nmetadata: {name: kube-vip, namespace: kube-system}\n\
                    spec: {hostNetwork: true, containers: [{name: kube-vip, image: 'registry.k8s.io/pause:lab'}]}\n";
    node.put("/etc/kubernetes/manifests/kube-vip.yaml", kube_vip);
    let given =
        ["/etc/kubernetes/manifests/kube-vip.yaml", "/etc/kubernetes/pki/ca.key", "/etc/kubernetes/pki/etcd/ca.crt"];
    let before = given.map(|path| node.read(path));
    node.sh("mv /etc/kubernetes/pki/ca.crt /root");
    node.cut("refuse", 2380);
    node.begin();
    node.await_cause("CertificatesUnavailable", &["pki/ca.crt"]);
    node.sh("mv /root/ca.crt /etc/kubernetes/pki");
    node.await_cause("EtcdUnhealthy", &["cp1", "2380"]);
    node.power_cycle(|| {
        given.iter().for_each(|path| tear(&node.on_disk(path), 0.0));
        node.mend();
    });
    node.joined();
    assert_eq!(given.map(|path| node.read(path)), before);
    assert_has(&node.read("/etc/kubernetes/kubelet.conf"), &["https://10.77.0.12:6443"]);
}

/// Another node's learner is named and left alone. Ours is added again if removed, and removed on giving up.
fn learners(cluster: &Cluster) {
    cluster.lab.run(&["etcdctl", "member", "add", "gone", "--learner", "--peer-urls=https://10.77.0.19:2380"]);
    let node = cluster.control_plane("cp2");
    node.cut("refuse", 2380);
    node.begin();
    let blocked = node.await_cause("EtcdLearnerBlocked", &["10.77.0.19:2380", "member remove"]);
    sleep(seconds(2.0));
    assert!(member_at(cluster, "10.77.0.19").is_some());
    cluster.sh(&format!("etcdctl{}", blocked["hint"].as_str().unwrap().split_once("etcdctl").unwrap().1));

    node.await_file(ETCD_MANIFEST);
    let first = member_at(cluster, "10.77.0.12").unwrap()["ID"].clone();
    remove_member(cluster, "10.77.0.12");
    until("a new learner", 0.5, || member_at(cluster, "10.77.0.12").filter(|member| member["ID"] != first));

    node.layer("deadline", "retry: {deadline: 1s}");
    node.sh("systemctl restart kubeadm-agent");
    assert_eq!((node.exit_code(), cluster.members().len(), node.has(ETCD_MANIFEST)), (4, 1, false));

    node.mend();
    node.forget_callers();
    node.sh("rm /etc/kubeadm-agent/conf.d/deadline.yaml; kubeadm-agent retry");
    node.joined();
}

/// The node waits outside etcd, with the port as its cause, and does not add one learner after another.
fn no_peer_answers(cluster: &Cluster) {
    let node = cluster.control_plane("cp2");
    stall_as_learner(&node);
    node.await_file("/var/lib/etcd/removed-member-1");
    let attempt = node.await_cause("EtcdUnhealthy", &["cp1", "2380"])["attempt"].clone();
    sleep(seconds(8.0));
    assert_has(node.status()["message"].as_str().unwrap(), &["cp1", "2380"]);
    assert_eq!((cluster.members().len(), &node.status()["attempt"]), (1, &attempt));
    node.mend();
    node.joined();
}

/// Our member votes, so the API is down while the node is, and the node has lost what its kubelet starts from.
fn voter_cannot_start(cluster: &Cluster) {
    let node = cluster.control_plane("cp2");
    // Keeps the kubelet from its certificate, which it asks of its own API server.
    node.sh("iptables -A OUTPUT -o lo -p tcp --dport 6443 -j REJECT --reject-with tcp-reset");
    node.begin();
    until("our vote", 0.2, || member_at(cluster, "10.77.0.12").filter(|member| member["isLearner"] != true));
    node.sh("pkill -STOP -x kubeadm-agent; iptables -F OUTPUT; rm /etc/kubernetes/bootstrap-kubelet.conf");
    node.power_cycle(|| {
        tear(&node.on_disk(ETCD_MANIFEST), 0.5);
        tear(&node.on_disk("/etc/kubernetes/pki/etcd/peer.key"), 0.0);
    });
    node.joined();
}

/// The shipped user data, with the cluster's own args, a user's patch and a layer for every component on top.
fn merged_args(cluster: &Cluster) {
    let args = "apiServer:\n  extraArgs:\n  - {name: enable-admission-plugins, value: 'NodeRestriction,NamespaceExists'}\n  \
                - {name: profiling, value: 'false'}\n  - {name: event-ttl, value: 2h}\n";
    cluster.up(|config| config.replace("controlPlaneEndpoint:", &format!("{args}controlPlaneEndpoint:")));
    let more = r#"
  - path: /run/patches/kube-apiserver+json.json
    content: '[{"op": "add", "path": "/spec/containers/0/command/-", "value": "--audit-log-maxage=7"}]'
  - path: /etc/kubeadm-agent/conf.d/60-more.yaml
    content: |
      apiVersion: kubeadm.k8s.io/v1beta3
      kind: ClusterConfiguration
      apiServer:
        extraArgs: {event-ttl: 3h, profiling: null, audit-log-path: /audit/log}
        extraVolumes: [{name: audit, hostPath: /var/audit, mountPath: /audit, pathType: DirectoryOrCreate}]
      ---
      apiVersion: kubeadm-agent/v1
      kind: AgentConfig
      extraArgs:
        apiServer: [{name: service-account-issuer, value: "https://z.example", mergePolicy: Prepend}]
        controllerManager: [{name: controllers, value: "-ttl-controller"}]
        scheduler: [{name: bind-address, value: 0.0.0.0}]
      ---
      apiVersion: kubeadm.k8s.io/v1beta4
      kind: JoinConfiguration
      nodeRegistration: {taints: [{key: mine, effect: NoSchedule}]}
runcmd:"#;
    let user_data = crate::worker::example(cluster, "control-plane").replace("\nruncmd:", more);
    let user_data =
        user_data.replace("      controlPlane:", "      patches: {directory: /run/patches}\n      controlPlane:");
    let node = cluster.boot("cp2", String::new(), Some(&user_data), true);
    node.joined();
    let check = || {
        let api = command_line(&node, "kube-apiserver");
        let issuers = "--service-account-issuer=https://z.example --service-account-issuer=https://kubernetes.default.svc.cluster.local";
        assert_has(
            &api,
            &[
                "plugins=NodeRestriction,NamespaceExists,PodNodeSelector",
                "--event-ttl=3h",
                "--audit-log-maxage=7",
                issuers,
            ],
        );
        assert_eq!(
            ["--enable-admission-plugins", "--event-ttl", "--profiling", "-issuer"]
                .map(|flag| api.matches(flag).count()),
            [1, 1, 0, 2]
        );
    };
    check();
    assert_has(
        &command_line(&node, "kube-controller-manager"),
        &["--controllers=*,bootstrapsigner,tokencleaner,-ttl-controller"],
    );
    assert!(!command_line(&node, "kube-scheduler").contains("127.0.0.1") && node.has("/var/audit"));
    assert_has(&cluster.sh("curl -s 10.77.0.12:2381/health"), &["true"]);
    assert_has(&node.object()["spec"]["taints"].to_string(), &["mine", "node-role.kubernetes.io/control-plane"]);

    let upgrade = "kubeadm upgrade node phase control-plane --dry-run --etcd-upgrade=false --patches /var/lib/kubeadm-agent/patches";
    assert_has(&node.sh(upgrade), &["NamespaceExists,PodNodeSelector", "--audit-log-maxage=7"]);
}

/// kubeadm 1.31 exits 0 here, and later ones wait five minutes.
fn bad_apiserver_flag(cluster: &Cluster) {
    let node = cluster.control_plane("cp2");
    node.layer("flag", "extraArgs: {apiServer: [{name: no-such-flag, value: x}]}");
    let started = node.begin();
    node.await_cause("ControlPlaneUnhealthy", &["kube-apiserver", "unknown flag: --no-such-flag"]);
    let named = started.elapsed();
    let voter =
        until("our vote", 0.5, || member_at(cluster, "10.77.0.12").filter(|member| member["isLearner"] != true));
    node.layer("flag", "retry: {deadline: 1s}");
    node.sh("systemctl restart kubeadm-agent");
    assert_eq!((node.exit_code(), node.has(SENTINEL), member_at(cluster, "10.77.0.12")), (4, false, Some(voter)));
    node.forget_callers();
    let given_up = started.elapsed();
    node.sh("rm /etc/kubeadm-agent/conf.d/flag.yaml; kubeadm-agent retry");
    let joined = node.joined() - started;
    println!("       the bad flag was named at {named:.1?}; given up at {given_up:.1?}; joined at {joined:.1?}");
}

fn pod_cannot_start(cluster: &Cluster) {
    let node = cluster.control_plane("cp2");
    let volume = "{name: a, hostPath: /missing, mountPath: /a, pathType: File}";
    node.put("/etc/kubeadm-agent/conf.d/a.yaml", format!("{{apiVersion: kubeadm.k8s.io/v1beta4, kind: ClusterConfiguration, apiServer: {{extraVolumes: [{volume}]}}}}"));
    node.begin();
    node.await_cause("ControlPlaneUnhealthy", &["/missing"]);
    node.sh("touch /missing; systemctl restart kubelet");
    node.joined();
}

fn late_and_wrong_inputs(cluster: &Cluster) {
    let mut node = cluster.control_plane("cp2");
    let (key, other_key) = (format!("{:064}", 7), "ab".repeat(32));
    let image = format!("registry.k8s.io/kube-scheduler:v{}", cluster.lab.version);
    node.sh(&format!("ctr -n k8s.io images tag {image} kept.example/image:1; ctr -n k8s.io images rm {image}"));
    cluster.kubectl("delete secret -nkube-system kubeadm-certs");
    node.begin();
    node.await_cause("CertificatesUnavailable", &["kubeadm-certs"]);
    cluster.sh(&format!("sed s/{key}/{other_key}/ /run/kubeadm/kubeadm.yaml > /run/k.yaml; kubeadm init phase upload-certs --upload-certs --config /run/k.yaml"));
    node.await_cause("ImagePullFailed", &[&image]);
    node.sh(&format!("ctr -n k8s.io images tag kept.example/image:1 {image}"));
    assert_eq!((node.exit_code(), &node.status()["reason"]), (3, &"CertificateKeyWrong".into()));
    node.config = node.config.replace(&key, &other_key);
    // Leaves certificates for an address that is then corrected.
    node.cut("refuse", 2379);
    let good = node.config.clone();
    node.sh("ip address add 10.77.0.77/24 dev eth0");
    node.config += "  localAPIEndpoint: {advertiseAddress: 10.77.0.77}\n";
    node.begin();
    node.await_cause("EtcdUnhealthy", &["2379"]);
    node.config = good;
    node.begin();
    node.await_cause("EtcdUnhealthy", &["2379"]);
    until("the new certificate", 0.2, || {
        node.try_sh("openssl x509 -text -in /etc/kubernetes/pki/apiserver.crt").1.contains("10.77.0.12").then_some(())
    });
    node.mend();
    node.begin();
    node.joined();
}

/// A dead voter at our own address is not ours to remove or to take for our own.
fn dead_voter(cluster: &Cluster) {
    let [second, third] = ["cp2", "cp3"].map(|name| cluster.control_plane(name));
    for node in [&second, &third] {
        node.begin();
        node.joined();
    }
    drop(third);
    cluster.kubectl("delete node cp3");
    let node = cluster.control_plane("cp3");
    node.begin();
    node.await_cause("EtcdUnhealthy", &["cp3", "10.77.0.13", "member remove"]);
    assert!(cluster.members().len() == 3 && !node.has(ETCD_MANIFEST));
    remove_member(cluster, "10.77.0.13");
    node.joined();
}

fn external_etcd(cluster: &Cluster) {
    let host = cluster.node("w1", String::new());
    host.sh("systemd-run etcd --data-dir /var/etcd --listen-client-urls http://0.0.0.0:2379 --advertise-client-urls http://10.77.0.101:2379");
    until("etcd", 0.2, || (host.try_sh("etcdctl endpoint health").0 == 0).then_some(()));
    // Debian's etcd is older than kubeadm asks of an external one.
    let lenient = |config: &str| config.replace("[SystemVerification]", "[SystemVerification, ExternalEtcdVersion]");
    cluster.up(|config| {
        lenient(&config)
            .replace("  local:\n    imageTag: 3.5.16-0", "  external: {endpoints: ['http://10.77.0.101:2379']}")
    });
    cluster.sh("cd /etc/kubernetes/pki; mkdir -p etcd; cp ca.crt ca.key etcd");
    let mut node = with_cas_on_disk(cluster);
    node.config = lenient(&node.config);
    node.begin();
    node.await_file("/var/lib/kubelet/kubeadm-flags.env");
    node.power_cycle(|| ());
    node.joined();
    assert!(!node.has(ETCD_MANIFEST));

    node.sh("kubeadm-agent leave");
    assert!(!cluster.kubectl("get nodes").contains("cp2") && !node.has("/etc/kubernetes/pki/ca.key"));
    assert_refused(&cluster.first(), "kubeadm-agent leave", &["LastControlPlane"]);
}

fn ipv6(cluster: &Cluster) {
    let to_ipv6 = |config: String| config.replace("10.77.0.1:6443", "\"[fd77::1]:6443\"");
    let addressed = |config: String, last: u8| {
        to_ipv6(config).replace(
            "nodeRegistration:\n",
            &format!("nodeRegistration:\n  kubeletExtraArgs: [{{name: node-ip, value: 'fd77::{last}'}}]\n"),
        )
    };
    cluster.up(|config| {
        let config = addressed(config, 11)
            .replace("skipPhases:", "localAPIEndpoint: {advertiseAddress: 'fd77::11'}\nskipPhases:");
        config.replace("controlPlaneEndpoint:", "networking: {serviceSubnet: 'fd99::/112'}\ncontrolPlaneEndpoint:")
    });
    let worker = cluster.node("w1", addressed(cluster.config("worker"), 101));
    worker.cut("refuse", 6443);
    worker.begin();
    worker.await_cause("ApiUnreachable", &["[fd77::1]:6443"]);
    worker.mend();
    worker.joined();
    let node = cluster.node(
        "cp2",
        addressed(cluster.config("control-plane"), 12) + "  localAPIEndpoint: {advertiseAddress: 'fd77::12'}\n",
    );
    stall_as_learner(&node);
    node.await_cause("EtcdUnhealthy", &["[fd77::11]:2380"]);
    node.power_cycle(|| {
        node.mend();
    });
    node.joined();
}

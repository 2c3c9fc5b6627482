//! `new-cluster` and `user-data`.

use std::os::unix::fs::PermissionsExt;

use kubeadm_agent::format::yaml;
use kubeadm_agent::net::pki;
use serde_json::{Value as Json, json};

use crate::render::run;
use crate::sandbox::{Ran, Sandbox, TOKEN, agent_config, assert_has, kubeadm_document, offline_join};

const NEW: &str = "new-cluster --endpoint api.example:6443 --output";
const ROLES: [&str; 3] = ["init", "control-plane", "worker"];

fn documents(text: &str) -> Vec<Json> {
    yaml::parse("", text).unwrap().iter().map(yaml::Node::to_json).collect()
}

fn mode(sandbox: &Sandbox, path: &str) -> u32 {
    sandbox.path(path).metadata().unwrap().permissions().mode() & 0o777
}

fn last_command(ran: &Ran) -> Json {
    ran.documents()[0]["runcmd"].as_array().unwrap().last().unwrap().clone()
}

#[test]
fn the_three_configs_fit_together_and_each_has_only_its_own_secrets() {
    let sandbox = Sandbox::new();
    let said = sandbox.run(&format!("{NEW} c")).ok();
    let texts = ROLES.map(|role| sandbox.read(&format!("c/{role}.yaml")));
    let [init, control_plane, worker] = texts.each_ref().map(|text| documents(text));
    let [ca, ca_key] = [0, 1].map(|index| init[2]["files"][index]["content"].as_str().unwrap());
    let (token, key) = (&init[0]["bootstrapTokens"][0]["token"], init[0]["certificateKey"].as_str().unwrap());
    let discovery = json!({"apiServerEndpoint": "api.example:6443", "token": token, "caCertHashes": pki::pins(ca)});
    assert_eq!(
        [&control_plane[0]["discovery"]["bootstrapToken"], &worker[0]["discovery"]["bootstrapToken"]],
        [&discovery; 2]
    );
    assert_eq!(control_plane[0]["controlPlane"]["certificateKey"], key);
    assert_eq!(pki::is_signed_by(&pki::passing_identity(ca, ca_key, "u", "g").unwrap(), ca), Some(true));

    let key_line = ca_key.lines().nth(3).unwrap();
    assert_eq!(texts.each_ref().map(|text| text.contains(key_line)), [true, false, false]);
    assert_eq!(texts.each_ref().map(|text| text.contains(key)), [true, true, false]);
    let shown = [said.out.clone(), said.err, sandbox.run("explain --config c/init.yaml").ok().out].concat();
    assert!([key_line, key, &token.as_str().unwrap()[7..]].iter().all(|secret| !shown.contains(secret)), "{shown}");
    assert_has(&said.out, &["24 hours", "kubeadm token create"]);

    assert_eq!(mode(&sandbox, "c"), 0o700);
    for role in ROLES {
        assert_eq!(mode(&sandbox, &format!("c/{role}.yaml")), 0o600);
        for command in ["validate", "validate --kubernetes-version 1.30", "user-data"] {
            assert_eq!(sandbox.run(&format!("{command} --config c/{role}.yaml")).ok().err, "");
        }
    }
    sandbox.run(&format!("{NEW} other --kubernetes-version 1.34.3")).ok();
    for role in ROLES {
        assert_eq!(sandbox.run(&format!("validate --config other/{role}.yaml")).ok().err, "");
        let agent = documents(&sandbox.read(&format!("other/{role}.yaml"))).pop().unwrap();
        assert_eq!(agent["kubernetes"]["version"], "v1.34.3");
    }
    let other = sandbox.read("other/init.yaml");
    sandbox.put("later.yaml", agent_config("kubernetes: {version: v1.34.5}"));
    for (layers, release) in [("", "v1.34.3"), (" --layer later.yaml", "v1.34.5")] {
        let rendered = sandbox.run(&format!("render --config other/init.yaml{layers}")).ok().documents();
        assert_eq!(rendered[1]["kubernetesVersion"], release);
    }
    assert!([key_line, key, token.as_str().unwrap()].iter().all(|secret| !other.contains(secret)));
}

#[test]
fn new_cluster_keeps_what_is_there_and_refuses_bad_input() {
    let sandbox = Sandbox::new();
    sandbox.put("c/worker.yaml", "earlier").run(&format!("{NEW} c")).ends(2, &["c/worker.yaml exists"]);
    assert!(sandbox.read("c/worker.yaml") == "earlier" && !sandbox.path("c/init.yaml").exists());
    let open = |path| std::fs::set_permissions(sandbox.path(path), PermissionsExt::from_mode(0o755)).unwrap();
    sandbox.put("shared/notes", "");
    open("shared");
    sandbox.run(&format!("{NEW} shared")).ends(2, &["open to other users"]);
    std::fs::remove_file(sandbox.path("shared/notes")).unwrap();
    sandbox.run(&format!("{NEW} shared")).ok();
    assert_eq!(mode(&sandbox, "shared"), 0o700);

    for endpoint in ["a", "https://a:1", "a:0", "a:65536", "a\"b:1", "fd00::1:6443", "10.0.0.256:1", "0.0.0.0:1", ":1"]
    {
        sandbox.run(&format!("new-cluster --output bad --endpoint {endpoint}")).ends(2, &["HOST:PORT"]);
    }
    sandbox.run(&format!("{NEW} bad --kubernetes-version 1.34")).ends(2, &["v1.34.3"]);
    sandbox.run(&format!("{NEW} bad --kubernetes-version v1.20.1")).ends(2, &["oldest", "1.29"]);
    assert!(!sandbox.path("bad").exists());
    sandbox.run("new-cluster --output six --endpoint [fd00::1]:6443").ok();
    sandbox.run("validate --config six/worker.yaml").ok();
}

#[test]
fn user_data_is_small_and_keeps_text_as_text() {
    let (config, url) = (offline_join("# {{ not jinja }} $(x)"), "https://a.example/$(x)';b");
    let ran = run(&format!("user-data --binary-url {url} --binary-sha256 {}", "a".repeat(64)), &[&config]).ok();
    let document = &ran.documents()[0];
    assert_eq!(
        [&document["write_files"][0]["content"], &document["write_files"][1]["content"]],
        [&config, &format!("url = \"{url}\"\n")]
    );
    assert!(ran.out.starts_with("#cloud-config\n") && ran.out.len() - config.len() < 1024, "{}", ran.out);
    run("user-data", &[&format!("{config}#{}", "x".repeat(17_000))]).ends(0, &["16 KiB"]);
}

#[test]
fn files_are_blocks_under_their_own_names_and_keep_their_order() {
    let sandbox = Sandbox::new();
    sandbox.put("join.yaml", offline_join("")).put("a/z.yaml", agent_config("")).put("$(b).bak", agent_config(""));
    let ran = sandbox.run("user-data --config join.yaml --layer a/z.yaml --layer $(b).bak").ok();
    assert_eq!(
        [0, 1, 2].map(|index| ran.documents()[0]["write_files"][index]["path"].clone()),
        [
            "/run/kubeadm/join.yaml",
            "/etc/kubeadm-agent/conf.d/50-user-data-00-z.yaml",
            "/etc/kubeadm-agent/conf.d/50-user-data-01---b-.bak.yaml"
        ]
    );
    assert_has(&ran.out, &["\n      kind: JoinConfiguration\n"]);
}

#[test]
fn kubeadms_flags_reach_the_node_and_their_secrets_stay_off_its_command_line() {
    let pasted = format!("a:1 --token {TOKEN} --discovery-token-ca-cert-hash sha256:{}", "f".repeat(64));
    let ran = run(&format!("user-data {pasted} --node-name n --ignore-preflight-errors A,B --new x"), &[]);
    let ran = ran.ends(0, &["--new is passed on"]);
    let flags = "/run/kubeadm-agent-flags.yaml";
    assert_eq!(
        last_command(&ran),
        json!([
            "kubeadm-agent",
            "join",
            "--config",
            flags,
            "--node-name=n",
            "--ignore-preflight-errors=A,B",
            "--new",
            "x"
        ])
    );
    let layer =
        |ran: &Ran, index: usize| documents(ran.documents()[0]["write_files"][index]["content"].as_str().unwrap());
    assert_eq!(layer(&ran, 0)[0]["discovery"]["bootstrapToken"]["token"], TOKEN);

    let init = kubeadm_document("v1beta4", "Init", "");
    let ran =
        run("user-data --kubernetes-version 1.34 --pod-network-cidr 10.1.0.0/16 -- --upload-certs", &[&init]).ok();
    assert_eq!(
        last_command(&ran),
        json!(["kubeadm-agent", "init", "--config", "/run/kubeadm/0.yaml", "--layer", flags, "--upload-certs"])
    );
    assert_eq!(layer(&ran, 1)[0]["networking"]["podSubnet"], "10.1.0.0/16");
    assert!(!ran.out.contains("kubernetesVersion"));
    let ran = run("user-data --for init --kubernetes-version v1.34.3", &[]).ok();
    assert_eq!(layer(&ran, 0)[1]["kubernetesVersion"], "v1.34.3");

    for (flags, words) in [
        ("--upload-certs", "only with init"),
        ("--layr a", "did you mean --layer"),
        ("--dry-run", "never give a node"),
        ("--token short", "6 lower-case"),
        ("--node-name {{v1.local_hostname}}", "--jinja"),
        ("--jinja --node-name {{ds[\"a\"]}}", "single quotes"),
    ] {
        assert_eq!(run(&format!("user-data {flags}"), &[&offline_join("")]).ends(2, &[words]).out, "");
    }
    run("user-data", &[]).ends(2, &["--config"]);
}

#[test]
fn an_init_that_cannot_be_joined_is_warned_of() {
    let (token, key) = (format!("--token {TOKEN}"), format!("--certificate-key {}", "a".repeat(64)));
    let needed = [
        (token.as_str(), "make up a token"),
        (&key, "make up a certificate key"),
        ("--upload-certs", "add --upload-certs"),
        ("--control-plane-endpoint a:1", "set controlPlaneEndpoint"),
    ];
    let all = format!("user-data --for init {}", needed.map(|(flag, _)| flag).join(" "));
    assert_eq!(run(&all, &[]).ok().err, "");
    for (flag, words) in needed {
        assert_eq!(run(&all.replace(&format!(" {flag}"), ""), &[]).ends(0, &[words]).err.lines().count(), 1);
    }
    run(&format!("{all} --skip-phases bootstrap-token"), &[]).ends(0, &["bootstrap-token is skipped"]);
    run(&all.replace("a:1", "127.0.0.1:1"), &[]).ends(0, &["loopback"]);
}

#[test]
fn only_an_inits_kubelet_layer_is_said_to_be_the_whole_clusters() {
    let init = kubeadm_document("v1beta4", "Init", "");
    let kubelet = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nmaxPods: 5\n";
    run("validate", &[&init, kubelet]).ends(0, &["1.yaml:2", "whole cluster's"]);
    assert_eq!(run("validate", &[&format!("{init}---\n{kubelet}")]).ok().err, "");
    assert_eq!(run("validate", &[&offline_join(""), kubelet]).ok().err, "");
}

#[test]
fn jinja_is_left_to_cloud_init_only_where_it_is_asked_for() {
    let config =
        offline_join("nodeRegistration:\n  name: {{ v1.local_hostname }}").replace(TOKEN, "{{ ds.meta_data.t }}");
    let layer = agent_config("files: [{path: /a, merge: Replace, content: '{{ v1.region }} ${#a}'}]");
    run("user-data", &[&config]).ends(2, &["--jinja"]);
    let all = run("user-data --jinja", &[&config, &layer]).ok().out;
    assert!(all.starts_with("## template: jinja\n#cloud-config\n"));
    assert_has(&all, &["name: {{ v1.local_hostname }}\n", "'{{ v1.region }} ${{ '{' }}#a}'"]);
    let one = run("user-data", &[&format!("\u{feff}---\n## template: jinja\n{config}").replace('\n', "\r\n"), &layer])
        .ok()
        .out;
    assert_has(&one, &["name: {{ v1.local_hostname }}\n", "'{{ '{' }}{ v1.region }} "]);
    run("user-data --jinja", &[&config.replace("sha256:f", "sha256:")]).ends(2, &["0.yaml:7", "CA hash"]);
}

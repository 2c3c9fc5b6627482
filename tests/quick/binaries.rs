//! Downloads of kubeadm and the kubelet, from a mirror on loopback.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};

use kubeadm_agent::base::failure::{Failure, Reason};
use kubeadm_agent::base::secret::Location;
use kubeadm_agent::config::kubernetes::Kubernetes;
use kubeadm_agent::host::Root;
use kubeadm_agent::net::pki::sha256;
use kubeadm_agent::node::binaries;

use crate::fake::{Authority, Request, Server, World, answer, serve};
use crate::sandbox::{Sandbox, assert_has, kubeadm_document, offline_join};

const KUBELET: &str = "/usr/local/bin/kubelet";

/// Large enough to come in pieces.
fn program(version: &str) -> String {
    let padding: String = (0..1_200_000).map(|line| format!("{line:07}\n")).collect();
    format!("#!/bin/sh\necho Kubernetes {version}; exit\n{padding}")
}

fn range(request: &Request) -> Option<(usize, usize)> {
    let (first, last) = request.head.lines().find_map(|line| line.strip_prefix("range: bytes="))?.split_once('-')?;
    Some((first.parse().ok()?, last.parse().ok()?))
}

/// Sends at most `limit` bytes of the body.
fn send_file(out: &mut dyn Write, request: &Request, content: &str, limit: usize) {
    match range(request) {
        _ if request.head.contains(".sha256 ") => answer(out, "200 OK", &sha256(content.as_bytes())),
        None => answer(out, "200 OK", content),
        Some((first, last)) => {
            let (part, length) = (&content[first..=last], content.len());
            let head = format!("content-range: bytes {first}-{last}/{length}\r\ncontent-length: {}", part.len());
            let body = &part[..part.len().min(limit)];
            let _ = write!(out, "HTTP/1.1 206 Partial Content\r\nconnection: close\r\n{head}\r\n\r\n{body}");
        }
    }
}

fn pinned(server: &Server, content: &str) -> Kubernetes {
    let mirror = Location::new(format!("http://127.0.0.1:{}/k8s/", server.port));
    Kubernetes { mirror, sha256: [("kubelet".into(), sha256(content.as_bytes()))].into(), ..Default::default() }
}

fn mirror(content: &str) -> Server {
    let content = content.to_owned();
    serve(None, move |_, request, out| send_file(out, request, &content, usize::MAX))
}

/// Says whether the kubelet was replaced.
fn install(sandbox: &Sandbox, settings: &Kubernetes, version: &str) -> Result<bool, Failure> {
    let root = Root::new(&sandbox.path("/"));
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let fetched = binaries::fetch(&root, settings, version, &["kubelet"], &Default::default()).await;
        let staged = fetched.map_err(|obstacle| obstacle.failure)?;
        assert_eq!(binaries::release_of("kubelet", &staged.path("kubelet")).await?, version);
        staged.install(&root, "kubelet").await
    })
}

#[test]
fn a_binary_is_replaced_once_and_the_old_one_is_kept() {
    let sandbox = Sandbox::new();
    for version in ["v1.33.1", "v1.34.3"] {
        let content = program(version);
        let server = mirror(&content);
        assert_eq!(install(&sandbox, &pinned(&server, &content), version), Ok(true));
        assert!(sandbox.read(KUBELET) == content);
        let requests = std::mem::take(&mut *server.requests.lock().unwrap());
        assert_has(&requests[0].head, &[&format!("get /k8s/{version}/bin/linux/"), "/kubelet "]);
        assert_eq!(install(&sandbox, &pinned(&server, &content), version), Ok(false));
        assert!(server.requests.lock().unwrap().is_empty());
    }
    assert!(sandbox.read("/var/lib/kubeadm-agent/replaced-binaries/kubelet") == program("v1.33.1"));
}

#[test]
fn what_cannot_be_trusted_is_not_installed() {
    let (sandbox, content) = (Sandbox::new(), program("v1.34.3"));
    let server = mirror(&content);
    let good = pinned(&server, &content);
    for (settings, version, reason, words) in [
        (pinned(&server, "other"), "v1.34.3", Reason::ChecksumMismatch, &*sha256(content.as_bytes())),
        (Kubernetes { sha256: [].into(), ..good.clone() }, "v1.34.3", Reason::ConfigInvalid, "plain http"),
        (Kubernetes { version: Some("1.33.1".into()), ..good.clone() }, "v1.34.3", Reason::ConfigInvalid, "v1.33.1"),
        (good.clone(), "v1.35.0", Reason::VersionSkew, "is v1.34.3"),
    ] {
        let failure = install(&sandbox, &settings, version).unwrap_err();
        assert_eq!(failure.reason, reason, "{failure}");
        assert_has(&failure.message, &["kubelet", words]);
        assert!(failure.message.len() + failure.hint.len() < 400 && !sandbox.path(KUBELET).exists());
    }
}

#[test]
fn a_download_goes_on_where_it_stopped_unless_what_it_left_is_damaged() {
    for is_damaged in [false, true] {
        let (sandbox, content, is_mended) =
            (Sandbox::new(), program("v1.34.3"), &*Box::leak(Box::new(AtomicBool::new(false))));
        let served = content.clone();
        let server = serve(None, move |_, request, out| {
            send_file(out, request, &served, if is_mended.load(Ordering::SeqCst) { usize::MAX } else { 1 << 20 })
        });
        let settings = pinned(&server, &content);
        assert_eq!(install(&sandbox, &settings, "v1.34.3").unwrap_err().reason, Reason::DownloadFailed);
        assert!(!sandbox.path(KUBELET).exists());
        if is_damaged {
            let piece = format!("/var/lib/kubeadm-agent/downloads/v1.34.3/kubelet.part/0-{}", content.len() / 2);
            sandbox.put(&piece, [0; 4096]);
        }
        is_mended.store(true, Ordering::SeqCst);
        server.requests.lock().unwrap().clear();
        assert_eq!(install(&sandbox, &settings, "v1.34.3"), Ok(true));
        assert!(sandbox.read(KUBELET) == content);
        let asked: usize = server.requests.lock().unwrap().iter().filter_map(range).map(|(a, b)| b - a + 1).sum();
        assert_eq!(asked < content.len(), !is_damaged);
    }
}

#[test]
fn a_redirect_is_followed_to_https_alone_and_without_credentials() {
    let (sandbox, authority, content) = (Sandbox::new(), Authority::new(), program("v1.34.3"));
    sandbox.put("ca.pem", authority.pem());
    let plain = mirror(&content);
    // This one knows nothing of ranges.
    let secure = serve(Some(authority.server(2000, false)), move |_, request, out| {
        send_file(out, &Request { head: request.head.replace("range:", ""), body: String::new() }, &content, 0)
    });
    for (scheme, target, works) in [("http", &plain, false), ("https", &secure, true)] {
        let port = target.port;
        let front = serve(Some(authority.server(2000, false)), move |_, request, out| {
            let path = request.head.split(' ').nth(1).unwrap();
            answer(out, &format!("302 Found\r\nlocation: {scheme}://127.0.0.1:{port}{path}"), "")
        });
        let mirror = Location::new(format!("https://me:hunter2@127.0.0.1:{}", front.port));
        let settings = Kubernetes { mirror, ca_file: Some(sandbox.path("ca.pem")), ..Default::default() };
        let result = install(&sandbox, &settings, "v1.34.3");
        assert!(result.is_ok() == works && !format!("{result:?}").contains("hunter2"), "{result:?}");
        assert_has(&front.requests.lock().unwrap()[0].head, &["authorization"]);
        let requests = target.requests.lock().unwrap();
        assert!(requests.is_empty() != works && requests.iter().all(|request| !request.head.contains("authorization")));
    }
}

#[test]
fn a_packages_binary_is_used_but_never_replaced() {
    let (sandbox, old, new) = (Sandbox::new(), program("v1.33.1"), program("v1.34.3"));
    install(&sandbox, &pinned(&mirror(&old), &old), "v1.33.1").unwrap();
    sandbox.put("/var/lib/dpkg/info/k8s-node.list", format!("/usr\n{KUBELET}\n"));
    let settings = pinned(&mirror(&new), &new);
    let failure = install(&sandbox, &settings, "v1.34.3").unwrap_err();
    assert_eq!(failure.reason, Reason::BinaryOwnedByPackage);
    assert_has(&failure.message, &["k8s-node", "v1.33.1"]);
    assert_eq!(install(&sandbox, &settings, "v1.33.1"), Ok(false));
}

#[test]
fn only_a_clear_no_from_rpm_lets_a_binary_be_replaced() {
    let (old, new) = (program("v1.33.1"), program("v1.34.3"));
    for (answer, expected) in [
        ("echo kubelet", Err(Reason::BinaryOwnedByPackage)),
        ("echo 'error: cannot open Packages database' >&2; exit 1", Err(Reason::HostError)),
        (r#"echo "file $4 is not owned by any package"; exit 1"#, Ok(true)),
    ] {
        let sandbox = Sandbox::new();
        install(&sandbox, &pinned(&mirror(&old), &old), "v1.33.1").unwrap();
        sandbox.put("/usr/bin/rpm", format!("#!/bin/sh\n{answer}\n"));
        std::fs::set_permissions(sandbox.path("/usr/bin/rpm"), Permissions::from_mode(0o755)).unwrap();
        let result = install(&sandbox, &pinned(&mirror(&new), &new), "v1.34.3");
        assert_eq!(result.map_err(|failure| failure.reason), expected);
    }
}

#[test]
fn a_join_installs_what_the_machine_lacks_and_leaves_its_own_unit_alone() {
    const UNIT: &str = "/etc/systemd/system/kubelet.service";
    for (own_unit, gets_drop_in) in
        [("", true), ("ExecStart=/usr/local/bin/kubelet", true), ("ExecStart=/a --b", false)]
    {
        let world = World::new();
        let (sandbox, kubelet) = (&world.sandbox, program("v1.34.3"));
        let kubeadm = sandbox.read("/bin/kubeadm");
        std::fs::remove_file(sandbox.path("/bin/kubeadm")).unwrap();
        if !own_unit.is_empty() {
            sandbox.put("/usr/lib/systemd/system/kubelet.service", own_unit);
        }
        let pins = format!("{{kubeadm: {}, kubelet: {}}}", sha256(kubeadm.as_bytes()), sha256(kubelet.as_bytes()));
        let server = serve(None, move |_, request, out| {
            send_file(out, request, if request.head.contains("/kubeadm ") { &kubeadm } else { &kubelet }, usize::MAX)
        });
        let mirror = format!("'http://127.0.0.1:{}'", server.port);
        sandbox.layer(&format!("kubernetes: {{version: 1.34.3, mirror: {mirror}, sha256: {pins}}}"));
        sandbox.run("join --config join.yaml").ok();
        assert!(world.has_sentinel() && sandbox.read("calls").starts_with("join"));
        assert_eq!(sandbox.read(UNIT).contains("ExecStart=/usr/local/bin/kubelet\n"), own_unit.is_empty());
        assert_eq!(sandbox.path(&format!("{UNIT}.d/10-kubeadm.conf")).exists(), gets_drop_in);
        sandbox.run("join --config join.yaml").ok();
    }
}

#[test]
fn the_settings_are_checked_without_a_kubeadm() {
    let sandbox = Sandbox::new();
    sandbox.put("join.yaml", offline_join("")).put("init.yaml", kubeadm_document("v1beta4", "Init", ""));
    for (fields, config, words) in [
        ("kubernetes: {version: '1.34'}", "join", "whole version"),
        ("kubernetes: {version: cluster}", "init", "no cluster"),
        ("kubernetes: {version: cluster, mirror: 'http://a.example'}", "join", "sha256.kubeadm"),
        ("kubernetes: {sha256: {kubelet: abc}}", "join", "64 hexadecimal"),
        ("nodeAddress: {subnet: 10.0.0.1}", "join", "not a subnet"),
    ] {
        sandbox.layer(fields).run(&format!("validate --config {config}.yaml")).ends(2, &["50.yaml:3:", words]);
    }
    let rendered = sandbox.layer("kubernetes: {version: 1.30.2}").run("render --config init.yaml").ok().out;
    assert_has(&rendered, &["kubernetesVersion: v1.30.2", "v1beta3"]);
    sandbox
        .layer("nodeAddress: {interface: none0}")
        .run("validate --config join.yaml")
        .ends(0, &["no address on none0"]);
}

//! `plan` and `apply` on an image.

use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use crate::fake::World;
use crate::sandbox::{Sandbox, assert_has, until};

pub fn entry(path: &str, content: &str, more: &str) -> String {
    format!("{{path: {path}, content: {}, {more}}}", serde_json::Value::from(content))
}

pub fn apply(sandbox: &Sandbox, entries: &[String]) -> crate::sandbox::Ran {
    sandbox.layer(&format!("files: [{}]", entries.join(", "))).run("apply")
}

#[test]
fn the_conflict_table_holds() {
    for (policy, first, code, second) in
        [("None", "A=2\n", 5, "A=9\n"), ("Overwrite", "A=2\n", 0, "A=2\nB=1\n"), ("Preserve", "A=1\n", 0, "A=9\nB=1\n")]
    {
        let (sandbox, more) = (Sandbox::new(), format!("resolveConflicts: {policy}"));
        apply(sandbox.put("/a.env", "A=1\n"), &[entry("/a.env", "A=2", &more)]).ok();
        assert_eq!(sandbox.read("/a.env"), first);
        let ran =
            apply(sandbox.put("/a.env", "A=9\n"), &[entry("/0.env", "N=1", ""), entry("/a.env", "A=2\nB=1", &more)]);
        assert_has(&(ran.out + &ran.err), &["/a.env: A"]);
        assert_eq!(
            (ran.code, sandbox.read("/a.env").as_str(), sandbox.path("/0.env").exists()),
            (code, second, code == 0)
        );

        let foreign = Sandbox::new();
        let ran = apply(
            foreign.put("/etc/kubernetes/kubelet.conf", "").put("/a.env", "A=9\n"),
            &[entry("/a.env", "A=2\nB=1", &more)],
        );
        assert_eq!((ran.code, foreign.read("/a.env").as_str()), (code, second));
    }
}

#[test]
fn naming_another_layer_says_what_goes() {
    let sandbox = Sandbox::new();
    let apply = |name: &str| {
        let files = entry(&format!("/{name}.env"), "A=1", "");
        sandbox.put(
            &format!("/{name}.yaml"),
            format!("apiVersion: kubeadm-agent/v1\nkind: AgentConfig\nfiles: [{files}]"),
        );
        sandbox.run(&format!("apply --layer {}", sandbox.path(&format!("/{name}.yaml")).display())).ok()
    };
    assert_eq!(apply("first").err + &apply("first").err, "");
    let ran = apply("second");
    assert_has(&(ran.out + &ran.err), &["removed: /first.env", "changed: /second.env", "first.yaml has set is undone"]);
}

#[test]
fn others_edits_outlive_the_agents_keys() {
    let sandbox = Sandbox::new();
    apply(sandbox.put("/a.toml", "a = 1\nb = 1\n"), &[entry("/a.toml", "a = 2\nb = 2\nt.c = 2", "")]).ok();
    sandbox.put("/a.toml", format!("mine = 1 # note\n{}", sandbox.read("/a.toml").replace("b = 2", "b = 9")));
    apply(&sandbox, &[]).ok();
    assert_eq!(sandbox.read("/a.toml").trim_end(), "mine = 1 # note\na = 1\nb = 9");
}

#[test]
fn layers_for_one_path_merge_first() {
    let sandbox = Sandbox::new();
    let replaced = entry("/a.json", "eyJhIjogMSwgImIiOiAxfQ==", "merge: Replace, encoding: Base64, mode: 0640");
    apply(sandbox.put("/more", "{\"b\": 2}"), &[replaced, "{path: /a.json, contentFrom: /more}".to_owned()]).ok();
    assert_eq!(
        (sandbox.read("/a.json").as_str(), sandbox.path("/a.json").metadata().unwrap().mode() & 0o777),
        ("{\"a\": 1, \"b\": 2}", 0o640)
    );
    apply(&sandbox, &[]).ok();
    assert!(!sandbox.path("/a.json").exists());
}

#[test]
fn plan_writes_nothing_and_hides_what_is_private() {
    let sandbox = Sandbox::new();
    sandbox.put("/open.env", "A=1\n").put("/private.env", "A=old-secret\n");
    std::fs::set_permissions(sandbox.path("/private.env"), std::fs::Permissions::from_mode(0o600)).unwrap();
    let entries = [
        entry("/open.env", "A=2", "restart: [a]"),
        entry("/private.env", "A=new-secret", ""),
        entry("/new.env", "A=new-secret", "sensitive: true"),
    ];
    let out = sandbox.layer(&format!("files: [{}]", entries.join(","))).run("plan").ok().out;
    assert_has(&out, &["-A=1\n+A=2\n", "+++ /private.env", "restart: a.service"]);
    assert!(!out.contains("-secret") && !sandbox.path("/var").exists() && sandbox.read("/open.env") == "A=1\n");
    sandbox.run("apply").ok();
    assert_eq!(
        ["/private.env", "/new.env"].map(|path| sandbox.path(path).metadata().unwrap().mode() & 0o777),
        [0o600; 2]
    );
    assert_eq!(sandbox.read("/var/lib/kubeadm-agent/backups/open.env"), "A=1\n");
}

#[test]
fn links_are_kept_and_none_leads_out_of_the_root() {
    let (sandbox, outside) = (Sandbox::new(), Sandbox::new());
    sandbox.put("/real.env", "A=1\n");
    symlink("/real.env", sandbox.path("/link.env")).unwrap();
    for link in ["/out", "/var"] {
        symlink(outside.path("/"), sandbox.path(link)).unwrap();
    }
    let climbing = format!("/../../..{}", outside.path("b.env").display());
    apply(&sandbox, &[entry("/link.env", "A=2", ""), entry("/out/a.env", "A=1", ""), entry(&climbing, "A=1", "")]).ok();
    assert!(sandbox.path("/link.env").is_symlink() && sandbox.read("/real.env") == "A=2\n");
    assert_eq!(std::fs::read_dir(outside.path("/")).unwrap().count(), 0);
}

#[test]
fn a_file_that_does_not_parse_is_left_as_it_is() {
    let cases: [(_, &[u8], _, _); 5] = [
        ("/a.json", b"{\n\"a\": 1,}", "{}", ":2:"),
        ("/a.toml", b"a = 1\nb =", "a = 2", ":2:"),
        ("/a.yaml", b"a: 1\na: 2", "a: 3", ":2:"),
        ("/a.env", b"A=1\n{\n", "A=2", ":2:"),
        ("/b.env", b"A=\xff", "A=2", ":1:3"),
    ];
    for (path, original, content, place) in cases {
        let sandbox = Sandbox::new();
        apply(sandbox.put(path, original), &[entry(path, content, "")]).ends(2, &[&format!("{path}{place}")]);
        assert_eq!(std::fs::read(sandbox.path(path)).unwrap(), original);
    }
}

const CONTAINERD: &str = "/etc/containerd/config.toml";
const DROP_IN: &str = "/etc/containerd/conf.d/a.toml";
const CRI_2: &str = "[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = 'x'\n";
const CRI_3: &str = "[plugins.'io.containerd.cri.v1.images']\nsnapshotter = 'x'\n";

#[test]
fn containerd_content_of_another_version_is_refused() {
    let (docker, metrics) =
        ("disabled_plugins = ['cri']", "[plugins.'io.containerd.server.v1.metrics']\naddress = 'x'");
    for (file, content, fault) in [
        ("version = 2", CRI_2, ""),
        ("version = 3", CRI_2, "written for version 2"),
        ("version = 2", CRI_3, "written for version 3"),
        ("version = 3", "version = 2", "written for version 2"),
        ("", CRI_2, "add `version = 2`"),
        (docker, "version = 2", "add `disabled_plugins = []`"),
        (docker, "version = 2\ndisabled_plugins = []", ""),
        ("version = 4", &format!("version = 3\n{CRI_3}"), ""),
        ("version = 4", "[metrics]\naddress = 'x'", "under metrics is written for version 3"),
        ("version = 4", metrics, ""),
        ("version = 3", metrics, "written for version 4"),
    ] {
        let sandbox = Sandbox::new();
        let ran = apply(sandbox.put(CONTAINERD, file), &[entry(CONTAINERD, content, "")]);
        ran.ends(if fault.is_empty() { 0 } else { 2 }, &[fault]);
        assert!(file == docker || sandbox.read(CONTAINERD).starts_with(file));
    }
    let sandbox = Sandbox::new();
    for content in [format!("version = 2\n{CRI_2}"), format!("version = 3\n{CRI_3}")] {
        apply(&sandbox, &[entry(CONTAINERD, &content, "")]).ok();
    }
}

#[test]
fn a_containerd_drop_in_is_judged_with_its_root_file() {
    let root = |version, table| format!("version = {version}\nimports = ['conf.d/*.toml']\n{table}");
    let other_key = "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nenable_cdi = true";
    for (file, program, content, fault) in [
        (root(3, ""), "", CRI_3, ""),
        ("version = 3".to_owned(), "", CRI_3, "add this file to `imports`"),
        (root(2, CRI_2), "", "version = 3", "config.toml is version 2"),
        (root(3, ""), "", CRI_2, "written for version 2"),
        (root(2, CRI_2), "github.com/containerd/containerd", other_key, "would lose plugins"),
        (root(2, CRI_2), "github.com/containerd/containerd/v2", other_key, ""),
        ("imports = ['gone.toml']".to_owned(), "", "", "does not start without gone.toml"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.put(CONTAINERD, &file).put("/usr/bin/containerd", program);
        let ran = apply(&sandbox, &[entry(DROP_IN, content, "merge: Replace"), entry("/a.env", "A=1", "")]);
        ran.ends(if fault.is_empty() { 0 } else { 2 }, &[fault]);
        assert_eq!((sandbox.path(DROP_IN).exists(), sandbox.path("/a.env").exists()), (fault.is_empty(), true));
    }
}

#[test]
fn containerds_unit_says_which_file_it_reads() {
    let sandbox = Sandbox::new();
    let unit = "[Service]\nEnvironment=CONFIG=/usr/share/containerd/config.toml\nExecStart=/c --config ${CONFIG}\n";
    sandbox.put("/usr/lib/systemd/system/containerd.service", unit).put("/usr/share/containerd/config.toml", "");
    let config = entry(CONTAINERD, "version = 3", "");
    apply(&sandbox, std::slice::from_ref(&config)).ends(2, &["it reads /usr/share/containerd/config.toml"]);
    let pointer = format!("[Service]\nEnvironment=CONFIG={CONTAINERD}");
    apply(&sandbox, &[config, entry("/etc/systemd/system/containerd.service.d/10.conf", &pointer, "")]).ok();
}

#[test]
fn the_installed_containerd_judges_the_planned_files() {
    // Like containerd 1.7, it shows only the last file's table. It knows no key `typo`.
    let program = r#"#!/bin/sh
PATH=/usr/bin:/bin
last=$(ls "${2%/*}"/*.toml | tail -n 1)
if grep -q broken "$last"; then echo "containerd: cannot load $last" >&2; exit 1; fi
grep -v typo "$last" | sed s/60s/1m0s/"#;
    for (path, line, fault) in [
        (CONTAINERD, "timeout = '60s'", ""),
        (CONTAINERD, "typo = true", r#"would not show plugins."io.containerd.grpc.v1.cri".typo"#),
        (DROP_IN, "broken = true", "containerd: cannot load /etc/containerd/conf.d/a.toml"),
        (DROP_IN, "enable_cdi = true", r#"would lose plugins."io.containerd.grpc.v1.cri".sandbox_image;"#),
        (DROP_IN, "sandbox_image = 'y'", ""),
    ] {
        let (sandbox, file) = (Sandbox::new(), format!("version = 2\nimports = ['conf.d/*']\n{CRI_2}old_typo = 1\n"));
        sandbox.put(CONTAINERD, &file).put("/bin/containerd", program);
        std::fs::set_permissions(sandbox.path("/bin/containerd"), PermissionsExt::from_mode(0o755)).unwrap();
        let content = format!("version = 2\n[plugins.'io.containerd.grpc.v1.cri']\n{line}");
        apply(&sandbox, &[entry(path, &content, "")]).ends(if fault.is_empty() { 0 } else { 2 }, &[fault]);
        assert_eq!(sandbox.read(CONTAINERD) != file || sandbox.path(DROP_IN).exists(), fault.is_empty());
    }
}

#[test]
fn the_daemon_repairs_drift_but_does_not_fight() {
    let world = World::new();
    apply(&world.sandbox, &[entry("/etc/a.env", "A=1", "resolveConflicts: Overwrite")]).ok();
    let _daemon = world.spawn("daemon");
    let drift = || world.sandbox.status()["conditions"][1].to_string();
    until(|| drift().contains("InSync").then_some(()));
    for _ in 0..3 {
        world.sandbox.put("/etc/a.env", "A=2\n");
        until(|| (world.sandbox.read("/etc/a.env") == "A=1\n").then_some(()));
    }
    world.sandbox.put("/etc/a.env", "A=2\n");
    until(|| drift().contains("/etc/a.env: A (another writer").then_some(()));
    assert_eq!(world.sandbox.read("/etc/a.env"), "A=2\n");
}

#[test]
fn changing_an_entry_neither_hides_a_conflict_nor_shows_a_secret() {
    let sandbox = Sandbox::new();
    apply(sandbox.put("/a.env", "A=1\n"), &[entry("/a.env", "A=hush", "sensitive: true")]).ok();
    assert!(!sandbox.layer("files: [{path: /a.env, content: B=1}]").run("plan").ok().out.contains("hush"));
    apply(sandbox.put("/a.env", "A=edited\n"), &[entry("/a.env", "B=1", "merge: Replace")]).ends(5, &["whole file"]);
}

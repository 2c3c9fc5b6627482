//! `plan` and `apply` on an image.

use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use crate::fake::World;
use crate::sandbox::{Sandbox, assert_has, until};

fn entry(path: &str, content: &str, more: &str) -> String {
    format!("{{path: {path}, content: {}, {more}}}", serde_json::Value::from(content))
}

fn apply(sandbox: &Sandbox, entries: &[String]) -> crate::sandbox::Ran {
    sandbox.layer(&format!("files: [{}]", entries.join(", "))).run("apply")
}

/// Checks the merge, that a second apply does nothing, and that dropping the entry gives the original bytes back.
#[track_caller]
fn assert_merge(path: &str, original: &str, content: &str, more: &str, expected: &str) {
    for frame in
        [|text: &str| text.to_owned(), |text: &str| format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n"))]
    {
        let sandbox = Sandbox::new();
        sandbox.put(path, frame(original));
        apply(&sandbox, &[entry(path, content, more)]).ok();
        assert_eq!(sandbox.read(path), frame(expected));
        assert_eq!(sandbox.run("apply").ok().out, "no changes\n");
        apply(&sandbox, &[]).ok();
        assert_eq!(sandbox.read(path), frame(original));
    }
}

#[test]
fn yaml_keeps_comments_quotes_and_other_documents() {
    let original = "# top\nkind: A\na: 'x'   # why\ngone: |\n  text\nempty:\nflow: {p: 1, q: 2}\nlist:\n- name: one\n  v: 1\n- v: 2\n  name: two\n- name: three\nplain: [1, 2]\n---\nkind: B\nb: 0x10\n";
    let content = "kind: B\nc: {d: no}\n---\nkind: A\na: y z\ngone: null\nempty: 1\nflow: {p: null, r: 'a,b'}\nplain: [3]\n\
                   list: [{name: two, v: null}, {name: three, $patch: delete}, {name: four, v: '4'}]\n---\nkind: C\n";
    let expected = "# top\nkind: A\na: \"y z\"   # why\nempty: 1\nflow: {q: 2, r: \"a,b\"}\nlist:\n- name: one\n  v: 1\n- \n  name: two\n- name: four\n  v: \"4\"\nplain: [3]\n\
                    ---\nkind: B\nb: 0x10\nc:\n  d: no\n---\nkind: C\n";
    assert_merge("/a.yaml", original, content, "", expected);
}

#[test]
fn a_change_to_an_anchor_does_not_reach_its_aliases() {
    assert_merge(
        "/a.yml",
        "a: &x\n  k: 1\nb: *x\nc:\n  <<: *x\n  l: 2\n",
        "a: {k: 5}",
        "",
        "a: &x\n  k: 5\nb:\n  k: 1\nc:\n  <<: *x\n  l: 2\n  k: 1\n",
    );
}

#[test]
fn json_keeps_order_and_exact_numbers() {
    let original = "{\n\t\"z\": 1.10,\n\t\"big\": 123456789012345678901234567890,\n\t\"s\": \"\\ud83d\\ude00\\/\",\n\t\"m\": {\"a\": 1},\n\t\"gone\": 1\n}\n";
    let expected = "{\n\t\"z\": 1.10,\n\t\"big\": 123456789012345678901234567890,\n\t\"s\": \"\\ud83d\\ude00\\/\",\n\t\"m\": {\"a\": 1, \"b\": 1e3},\n\t\"new\": \"k=v\"\n}\n";
    assert_merge("/a.json", original, r#"{"m": {"b": 1e3}, "new": "k=v"}"#, "delete: [gone]", expected);
}

#[test]
fn toml_keeps_comments_and_dotted_keys_and_gets_headers() {
    let original = "a.x = 1\nb = 0x10 # why\na.y = 3\n\n[t.\"u.v\"]\n  on = false  # keep\n  gone = [\n    1,\n  ]\n  i = { p = 1 }\n\n[[n]]\nname = 'one'\n\n# end\n";
    let content = "b = 17\na.z = 'e'\nt.k = 1\nt.'u.v' = { on = true, new = \"\\e\", i.q = 2, sub.s = 1 }\nn = [{name = 'one', v = 1}, {name = 'two'}]";
    let expected = "a.x = 1\nb = 17 # why\na.y = 3\na.z = \"e\"\n\n[t.\"u.v\"]\n  on = true  # keep\n  i = { p = 1, q = 2 }\n  new = \"\\u001b\"\n\n[t.\"u.v\".sub]\ns = 1\n\n[t]\nk = 1\n\n\
                    [[n]]\nname = 'one'\nv = 1\n\n[[n]]\nname = \"two\"\n\n# end\n";
    assert_merge("/a.toml", original, content, "delete: ['t.\"u.v\".gone']", expected);
}

#[test]
fn key_value_files_keep_their_own_spelling() {
    assert_merge(
        "/a.env",
        "# c\nexport A=1 # why\nB=\"x\nC=y\"\nD=1\nD=2\n",
        "A=\"2 3\"\nC='z'",
        "delete: [D]",
        "# c\nexport A=\"2 3\" # why\nB=\"x\nC=y\"\nC='z'\n",
    );
    assert_merge(
        "/etc/sysctl.d/k.conf",
        "; c\nnet/ipv4/ip_forward  = 0\n",
        "net.ipv4.ip_forward=1\n-vm.x = 1 2",
        "",
        "; c\nnet/ipv4/ip_forward  = 1\n-vm.x = 1 2\n",
    );
    assert_merge("/a.properties", "! c\na\\ b : 1\\\n  2\nc d\ne\n", "a\\ b=3\ne=4", "", "! c\na\\ b : 3\nc d\ne=4\n");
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

#[test]
fn containerd_content_of_another_version_is_refused() {
    let (two, three) = (
        "[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = 'x'",
        "[plugins.'io.containerd.cri.v1.images']\na = 1",
    );
    for (file, content, code) in [
        ("version = 2", two, 0),
        ("version = 3", two, 2),
        ("version = 2", three, 2),
        ("version = 3", "version = 2", 2),
        ("", two, 2),
    ] {
        let (sandbox, path) = (Sandbox::new(), "/etc/containerd/config.toml");
        apply(sandbox.put(path, file), &[entry(path, content, "")]).ends(code, &[]);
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
fn items_that_share_a_name_all_stay() {
    let original = "kind: Pod\nmetadata: {name: p}\nmounts:\n  - {name: v, at: /a}\n  - {name: v, at: /b}\n";
    let expected = "kind: Pod\nmetadata: {name: p, namespace: s}\nmounts:\n  - {name: v, at: /a}\n  - {name: v, at: /b}\n  - name: w\n";
    assert_merge(
        "/p.yaml",
        original,
        "{kind: Pod, metadata: {name: p, namespace: s}, mounts: [{name: w}]}",
        "",
        expected,
    );
}

#[test]
fn a_hash_is_a_comment_only_outside_quotes() {
    assert_merge("/a.env", "A= # unset\nB=--l=\"a #1\"\nC=it's\n", "A=2\nB=x", "", "A=2 # unset\nB=x\nC=it's\n");
}

#[test]
fn changing_an_entry_neither_hides_a_conflict_nor_shows_a_secret() {
    let sandbox = Sandbox::new();
    apply(sandbox.put("/a.env", "A=1\n"), &[entry("/a.env", "A=hush", "sensitive: true")]).ok();
    assert!(!sandbox.layer("files: [{path: /a.env, content: B=1}]").run("plan").ok().out.contains("hush"));
    apply(sandbox.put("/a.env", "A=edited\n"), &[entry("/a.env", "B=1", "merge: Replace")]).ends(5, &["whole file"]);
}

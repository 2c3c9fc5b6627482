//! Drives `tests/lab/lab`. Anything unexpected panics, which fails the scenario.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value as Json;

pub const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
pub const CONFIG: &str = "/run/kubeadm/kubeadm-join-config.yaml";
pub const SENTINEL: &str = "/run/cluster-api/bootstrap-success.complete";
pub const TOKEN: &str = "abcdef.0123456789abcdef";
/// Only so that a broken run ends. No scenario measures anything by it.
const PATIENCE: Duration = Duration::from_secs(180);

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Contender {
    Agent,
    Plain,
}

/// The binary under test: the one that `AGENT` names, or this build's.
pub fn agent() -> PathBuf {
    std::path::absolute(std::env::var("AGENT").unwrap_or(env!("CARGO_BIN_EXE_kubeadm-agent").to_owned())).unwrap()
}

pub fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

#[track_caller]
pub fn until<T>(what: &str, step: f64, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "waited in vain for {what}");
        sleep(seconds(step));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[derive(Clone)]
pub struct Lab {
    pub name: String,
    pub version: String,
    pub containerd: &'static str,
    pub is_stock: bool,
}

impl Lab {
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(format!("{PROJECT}/tests/lab/lab"));
        command.args(args).env("LAB_NAME", &self.name).env("LAB_K8S", &self.version).stdin(Stdio::null());
        command.env("LAB_CONTAINERD", self.containerd).env("LAB_STOCK", if self.is_stock { "1" } else { "" });
        command
    }

    pub fn output(&self, args: &[&str], input: &[u8]) -> Output {
        let mut child =
            self.command(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(input);
        child.wait_with_output().unwrap()
    }

    #[track_caller]
    pub fn feed(&self, args: &[&str], input: &[u8]) -> String {
        let Output { status, stdout, stderr } = self.output(args, input);
        let stdout = String::from_utf8_lossy(&stdout).into_owned();
        assert!(status.success(), "lab {args:?}: {status}\n{stdout}{}", String::from_utf8_lossy(&stderr));
        stdout
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> String {
        self.feed(args, b"")
    }
}

/// A lab, and the moment at which each Node of its cluster first became Ready.
pub struct Cluster {
    pub lab: Lab,
    pub contender: Contender,
    folder: PathBuf,
    workers: AtomicU32,
    ready_at: Arc<Mutex<HashMap<String, Instant>>>,
    is_down: Arc<AtomicBool>,
}

impl Cluster {
    /// Without a node yet.
    pub fn empty(name: &str, version: &str, contender: Contender) -> Self {
        // With a prefix, two runners can work side by side.
        let name = std::env::var("LAB_NAME").map_or(name.to_owned(), |prefix| format!("{prefix}-{name}"));
        let lab = Lab { name, version: version.to_owned(), containerd: "1", is_stock: false };
        lab.run(&["down"]);
        lab.run(&["build"]);
        let folder = lab.run(&["folder"]).trim().into();
        Self { lab, contender, folder, workers: 0.into(), ready_at: Arc::default(), is_down: Arc::default() }
    }

    /// Makes cp1 a cluster with plain kubeadm. `edit` changes its config.
    pub fn up(&self, edit: impl FnOnce(String) -> String) {
        if !self.folder.join("cp1").exists() {
            self.lab.run(&["start", "cp1"]);
        }
        self.lab.feed(&["init"], edit(self.config("init")).as_bytes());
        let is_signed = || self.kubectl("get cm -nkube-public cluster-info -oyaml").contains("jws-kubeconfig-abcdef");
        until("a signed cluster-info", 0.3, || is_signed().then_some(()));
        self.watch_nodes();
    }

    /// Waits until the first node has stopped keeping the cores busy.
    pub fn settle(&self) {
        until("cp1's pods", 1.0, || (self.kubectl("get pods -nkube-system").matches("1/1").count() >= 4).then_some(()));
    }

    pub fn watch_nodes(&self) {
        let (lab, ready_at, is_down) = (self.lab.clone(), self.ready_at.clone(), self.is_down.clone());
        let columns = r#"jsonpath={.metadata.name} {.status.conditions[?(@.type=="Ready")].status}{"\n"}"#;
        std::thread::spawn(move || {
            while !is_down.load(Ordering::Relaxed) {
                let mut watch = lab.command(&["kubectl", "get", "nodes", "--watch", "-o", columns]);
                let mut watch = watch.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
                for line in BufReader::new(watch.stdout.take().unwrap()).lines().map_while(Result::ok) {
                    if let Some(name) = line.strip_suffix(" True") {
                        ready_at.lock().unwrap().entry(name.to_owned()).or_insert_with(Instant::now);
                    }
                }
                let _ = watch.wait();
                sleep(seconds(0.2));
            }
        });
    }

    pub fn config(&self, role: &str) -> String {
        self.lab.run(&["config", role])
    }

    /// Runs a script on cp1, where kubectl is the administrator.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.lab.run(&["exec", "cp1", "env", "KUBECONFIG=/etc/kubernetes/admin.conf", "bash", "-ec", script])
    }

    /// Tries again, since the API is away for a moment whenever etcd gains or loses a member.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.sh(&format!("for _ in $(seq 20); do kubectl {arguments} && exit; sleep 1; done; false"))
    }

    pub fn members(&self) -> Vec<Json> {
        let list = || {
            serde_json::from_slice::<Json>(&self.lab.output(&["etcdctl", "member", "list", "-wjson"], b"").stdout).ok()
        };
        until("etcd's members", 0.5, list)["members"].as_array().unwrap().clone()
    }

    pub fn next_worker(&self) -> String {
        format!("w{}", self.workers.fetch_add(1, Ordering::Relaxed) % 98 + 1)
    }

    pub fn worker(&self) -> Node<'_> {
        self.node(&self.next_worker(), self.config("worker"))
    }

    pub fn control_plane(&self, name: &str) -> Node<'_> {
        self.node(name, self.config("control-plane"))
    }

    /// A booted node with the contender installed.
    pub fn node(&self, name: &str, config: String) -> Node<'_> {
        let node = self.boot(name, config, None, self.contender == Contender::Agent);
        if self.contender == Contender::Agent {
            node.sh("kubeadm-agent install");
        }
        node
    }

    /// cp1, which plain kubeadm has made, with the contender installed.
    pub fn first(&self) -> Node<'_> {
        let (name, config, command) = ("cp1".to_owned(), String::new(), String::new());
        let node = Node { cluster: self, name, config, command, callers: Mutex::default() };
        if self.contender == Contender::Agent {
            self.lab.feed(&["put", "cp1", "/usr/local/bin/kubeadm-agent", "0755"], &std::fs::read(agent()).unwrap());
            node.sh("kubeadm-agent install");
        }
        node
    }

    /// A node as its image and its user data make it.
    pub fn boot(&self, name: &str, config: String, user_data: Option<&str>, has_agent: bool) -> Node<'_> {
        self.boot_in(&self.lab, name, config, user_data, has_agent)
    }

    /// `lab` is this cluster's, with other settings for a new node.
    pub fn boot_in(&self, lab: &Lab, name: &str, config: String, user_data: Option<&str>, has_agent: bool) -> Node<'_> {
        let scratch = tempfile::tempdir().unwrap();
        let (files, seed) = (scratch.path().join("files"), scratch.path().join("user-data"));
        std::fs::create_dir_all(files.join("usr/local/bin")).unwrap();
        if has_agent {
            std::fs::copy(agent(), files.join("usr/local/bin/kubeadm-agent")).unwrap();
        }
        std::fs::write(&seed, user_data.unwrap_or_default()).unwrap();
        let mut start = lab.command(&["start", name]);
        assert!(start.args(user_data.map(|_| &seed)).env("LAB_FILES", &files).status().unwrap().success());
        self.ready_at.lock().unwrap().remove(name);
        let program = if self.contender == Contender::Agent { "kubeadm-agent" } else { "kubeadm" };
        Node {
            cluster: self,
            name: name.to_owned(),
            config,
            command: format!("{program} join --config {CONFIG}"),
            callers: Mutex::default(),
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.is_down.store(true, Ordering::Relaxed);
        self.lab.output(&["down"], b"");
    }
}

pub struct Node<'a> {
    pub cluster: &'a Cluster,
    pub name: String,
    pub config: String,
    /// What `begin` runs.
    pub command: String,
    callers: Mutex<Vec<Child>>,
}

impl Node<'_> {
    pub fn folder(&self) -> PathBuf {
        self.cluster.folder.join(&self.name)
    }

    /// A file of the running node, as the host can reach it.
    fn inside(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", std::fs::read_to_string(self.folder().join("pid")).unwrap_or_default().trim())
            .into()
    }

    /// A file on the disk of a node that is off.
    pub fn on_disk(&self, path: &str) -> PathBuf {
        self.folder().join("upper").join(path.trim_start_matches('/'))
    }

    /// A VM's files can be reached only through its own kernel.
    pub fn has(&self, path: &str) -> bool {
        if self.name.starts_with("vm") {
            return self.try_sh(&format!("stat {path}")).0 == 0;
        }
        self.inside(path).symlink_metadata().is_ok()
    }

    #[track_caller]
    pub fn await_file(&self, path: &str) {
        until(path, 0.002, || self.has(path).then_some(()));
    }

    pub fn read(&self, path: &str) -> String {
        if self.name.starts_with("vm") {
            return self.try_sh(&format!("cat {path} 2> /dev/null")).1;
        }
        std::fs::read_to_string(self.inside(path)).unwrap_or_default()
    }

    pub fn put(&self, path: &str, content: impl AsRef<[u8]>) {
        self.cluster.lab.feed(&["put", &self.name, path, "0644"], content.as_ref());
    }

    pub fn layer(&self, name: &str, fields: &str) {
        self.put(
            &format!("/etc/kubeadm-agent/conf.d/{name}.yaml"),
            format!("apiVersion: kubeadm-agent/v1\nkind: AgentConfig\n{fields}\n"),
        );
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.cluster.lab.run(&["exec", &self.name, "sh", "-ec", script])
    }

    /// The exit code, and both streams.
    pub fn try_sh(&self, script: &str) -> (i32, String) {
        let output = self.cluster.lab.output(&["exec", &self.name, "sh", "-c", &format!("exec 2>&1; {script}")], b"");
        (output.status.code().unwrap_or(-1), String::from_utf8_lossy(&output.stdout).into_owned())
    }

    pub fn cut(&self, manner: &str, port: u16) {
        self.cluster.lab.run(&["cut", &self.name, manner, &port.to_string()]);
    }

    pub fn mend(&self) -> Instant {
        self.cluster.lab.run(&["mend", &self.name]);
        Instant::now()
    }

    /// Starts the command once. Plain kubeadm gets the sentinel from its caller; the agent must write its own.
    pub fn begin(&self) -> Instant {
        self.cluster.lab.feed(&["put", &self.name, CONFIG], self.config.as_bytes());
        let is_plain = self.command.starts_with("kubeadm ") && self.sh("command -v kubeadm") == "/usr/bin/kubeadm\n";
        self.call(&format!("{} || exit; ! {is_plain} || install -D /dev/null {SENTINEL}", self.command))
    }

    /// Starts a script, whose end `exit_code` waits for.
    pub fn call(&self, script: &str) -> Instant {
        let log = std::fs::File::options().append(true).create(true).open(self.folder().join("join.log")).unwrap();
        let mut caller = self.cluster.lab.command(&["exec", &self.name, "sh", "-c", script]);
        self.callers.lock().unwrap().push(caller.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        Instant::now()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder().join("join.log")).unwrap_or_default()
    }

    pub fn ended(&self) -> Option<i32> {
        self.callers.lock().unwrap().last_mut()?.try_wait().unwrap().map(|status| status.code().unwrap_or(-1))
    }

    /// Of the latest caller.
    #[track_caller]
    pub fn exit_code(&self) -> i32 {
        until("the command's end", 0.01, || self.ended())
    }

    pub fn forget_callers(&self) {
        self.callers.lock().unwrap().drain(..).for_each(|mut caller| drop(caller.wait()));
    }

    pub fn power_cycle(&self, while_off: impl FnOnce()) -> Instant {
        self.cluster.lab.run(&["kill", &self.name]);
        self.forget_callers();
        while_off();
        let started = Instant::now();
        self.cluster.lab.run(&["start", &self.name]);
        started
    }

    pub fn status(&self) -> Json {
        serde_json::from_str(&self.read("/run/kubeadm-agent/status.json")).unwrap_or_default()
    }

    /// Waits until the status gives this reason, with these words in its message or hint.
    #[track_caller]
    pub fn await_cause(&self, reason: &str, words: &[&str]) -> Json {
        until(&format!("{reason} with {words:?}"), 0.05, || {
            let status = self.status();
            let text = format!("{} {}", status["message"], status["hint"]);
            let is_it = status["reason"] == reason && words.iter().all(|word| text.contains(word));
            assert!(is_it || status["state"] != "Succeeded", "succeeded, and never said {reason}");
            is_it.then_some(status)
        })
    }

    /// The sentinel comes before the last status, so that a status of success implies it.
    #[track_caller]
    pub fn await_success(&self) {
        until("a success", 0.01, || (self.has(SENTINEL) && self.status()["state"] != "Running").then_some(()));
    }

    /// Waits for the sentinel and a Ready Node, checks a control plane's label and vote, and gives the moment.
    #[track_caller]
    pub fn joined(&self) -> Instant {
        until("the sentinel", 0.01, || {
            assert!(self.has(SENTINEL) || self.ended().is_none_or(|code| code == 0), "gave up");
            self.has(SENTINEL).then_some(())
        });
        let finished = Instant::now();
        let ready = until("a Ready Node", 0.01, || self.cluster.ready_at.lock().unwrap().get(&self.name).copied());
        self.await_success();
        if self.name.starts_with("cp") {
            assert_has(&self.cluster.kubectl("get nodes -lnode-role.kubernetes.io/control-plane"), &[&self.name]);
        }
        if self.has("/etc/kubernetes/manifests/etcd.yaml") {
            let members = self.cluster.members();
            assert!(
                members.iter().any(|member| member["name"] == *self.name && member["isLearner"] != true),
                "not a voter: {members:?}"
            );
        }
        finished.max(ready)
    }

    pub fn object(&self) -> Json {
        serde_json::from_str(&self.cluster.kubectl(&format!("get node {} -ojson", self.name))).unwrap()
    }

    pub fn pid_of(&self, unit: &str) -> String {
        self.sh(&format!("systemctl show -pMainPID {unit}"))
    }
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() && self.cluster.contender == Contender::Agent {
            let script = "journalctl -u kubeadm-agent -n 70 -o short-precise | cut -c1-330; journalctl -u kubelet -n 8 | cut -c1-330; tail -n 20 /var/log/cloud-init-output.log";
            eprintln!("--- {} of {}\n{}{}", self.name, self.cluster.lab.name, self.log(), self.try_sh(script).1);
        }
        self.cluster.lab.output(&["remove", &self.name], b"");
        self.forget_callers();
    }
}

pub fn project_file(path: &str) -> String {
    std::fs::read_to_string(Path::new(PROJECT).join(path)).unwrap()
}

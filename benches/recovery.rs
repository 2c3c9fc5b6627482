//! The agent beside plain kubeadm in the lab. Needs root.
//!
//! `cargo bench --bench recovery -- [RUNS] [trials [TRIAL...]] [control-plane] [long-outage] [upgrade]
//! [peers-blocked] [causes] [requests] [crowd] [footprint] [outage]`

#![allow(clippy::unwrap_used)]

#[path = "../tests/cluster/causes.rs"]
mod causes;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/cluster/lab.rs"]
mod lab;
#[path = "../tests/cluster/trials.rs"]
mod trials;
#[path = "../tests/cluster/versions.rs"]
mod versions;

use std::collections::BTreeMap;
use std::thread::sleep;

use lab::{Cluster, Contender, Node, agent, seconds};

const CONTENDERS: [Contender; 2] = [Contender::Plain, Contender::Agent];
const FAULTS: [&str; 5] = ["api-refused", "api-dropped", "api-lost-mid-join", "runtime-late", "token-late"];

fn cluster(name: &str, contender: Contender) -> Cluster {
    let cluster = Cluster::empty(name, &std::env::var("LAB_K8S").unwrap_or("1.34.3".to_owned()), contender);
    cluster.up(|config| config);
    cluster.settle();
    cluster
}

fn trial(name: &str) -> trials::Trial {
    trials::TRIALS.iter().find(|(known, _)| *known == name).unwrap().1
}

/// Prints a row and gives the ratio of the means. The contenders take turns, with faults of the same lengths.
fn compare(name: &str, runs: usize, time: impl Fn(Contender, trials::Trial, f64) -> f64) -> f64 {
    let trial = trial(name);
    let times: Vec<_> = (0..runs)
        .map(|run| CONTENDERS.map(|contender| time(contender, trial, (run as f64 + 0.5) / runs as f64)))
        .collect();
    row(name, &times)
}

fn row(name: &str, times: &[[f64; 2]]) -> f64 {
    let runs = times.len();
    let [plain, agent] = [0, 1].map(|side| {
        let side = times.iter().map(|pair| pair[side]);
        let mean = side.clone().sum::<f64>() / runs as f64;
        (mean, format!("{mean:.2} ({:.1} to {:.1})", side.clone().fold(f64::MAX, f64::min), side.fold(0.0, f64::max)))
    });
    println!("| {name} | {runs} | {} | {} | {:.2}x |", plain.1, agent.1, plain.0 / agent.0);
    plain.0 / agent.0
}

/// `only` may name some of the trials.
fn workers(runs: usize, only: &[&String]) {
    let cluster = std::cell::RefCell::new(cluster("bench", Contender::Agent));
    let time = |contender, trial: trials::Trial, spread| {
        cluster.borrow_mut().contender = contender;
        trial(&cluster.borrow(), spread).as_secs_f64()
    };
    if !only.is_empty() {
        for name in only {
            compare(name, runs, time);
        }
        return;
    }
    compare("healthy", runs * 3, time);
    let product: f64 = FAULTS.iter().map(|name| compare(name, runs, time)).product();
    println!("| geometric mean of the faults | | | | {:.2}x |", product.powf(1.0 / FAULTS.len() as f64));
}

/// What a worker's join asks of the API server, by its audit log. `benches/fleet.rs` takes these figures.
fn requests(runs: usize) {
    const AUDIT: &str = "apiServer:
  extraArgs: [{name: audit-policy-file, value: /audit/policy}, {name: audit-log-path, value: /audit/log}]
  extraVolumes: [{name: audit, hostPath: /audit, mountPath: /audit}]
etcd:";
    const POLICY: &str = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata}]\n";
    let mut cluster = Cluster::empty("bench", "1.34.3", Contender::Agent);
    cluster.lab.run(&["start", "cp1"]);
    cluster.lab.feed(&["put", "cp1", "/audit/policy"], POLICY.as_bytes());
    cluster.up(|config| config.replace("etcd:", AUDIT));
    cluster.settle();
    for contender in CONTENDERS {
        cluster.contender = contender;
        let mut counts = BTreeMap::<String, usize>::new();
        for _ in 0..runs {
            let node = cluster.worker();
            cluster.sh(": > /audit/log");
            node.begin();
            node.joined();
            sleep(seconds(2.0));
            let log = cluster.sh("cat /audit/log");
            let events = log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
            for event in events.filter(|event| event["stage"] == "RequestReceived") {
                let program = event["userAgent"].as_str().unwrap_or_default().split('/').next().unwrap();
                if program.starts_with("kube") && event["sourceIPs"][0] == "10.77.0.1" {
                    *counts.entry(program.to_owned()).or_default() += 1;
                }
            }
        }
        for (program, count) in counts.iter().filter(|(program, _)| *program != "kubectl") {
            println!("{contender:?}: {:.1} requests by {program}", *count as f64 / runs as f64);
        }
    }
}

/// Fifteen workers wait out one outage.
fn crowd() {
    for contender in CONTENDERS {
        let cluster = cluster("bench", contender);
        let nodes: Vec<_> = (0..15).map(|_| cluster.worker()).collect();
        for node in &nodes {
            node.cut("refuse", 6443);
            node.begin();
        }
        sleep(seconds(15.0));
        let mended = nodes.iter().map(Node::mend).min().unwrap();
        println!(
            "{contender:?}: 15 workers joined {:.1} s after the outage",
            (nodes.iter().map(Node::joined).max().unwrap() - mended).as_secs_f64()
        );
    }
}

fn footprint() {
    let cluster = cluster("bench", Contender::Agent);
    let node = cluster.worker();
    node.layer(
        "files",
        "files: [{path: /etc/sysctl.d/k.conf, content: 'vm.swappiness = 1'}]\nextraArgs: {kubelet: {max-pods: 50}}",
    );
    node.begin();
    node.joined();
    // Until the threads that did the join's blocking work have ended.
    sleep(seconds(15.0));
    let process = format!("/proc/{}", node.pid_of("kubeadm-agent").trim().trim_start_matches("MainPID="));
    let on_cpu = || {
        node.sh(&format!("cut -d' ' -f1 {process}/task/*/schedstat"))
            .lines()
            .map(|nanos| nanos.parse::<f64>().unwrap() / 1e6)
            .sum::<f64>()
    };
    let before = on_cpu();
    sleep(seconds(30.0));
    println!("CPU in 30 idle seconds: {:.1} ms", on_cpu() - before);
    println!("binary: {:.1} MB", std::fs::metadata(agent()).unwrap().len() as f64 / 1e6);
    print!("{}", node.sh(&format!("grep -E 'VmHWM|RssAnon' {process}/status")));
    for command in [
        "status",
        "wait",
        "doctor",
        "plan",
        "apply",
        "install",
        "retry",
        "bundle -o /run/b",
        &format!("join --config {}", lab::CONFIG),
    ] {
        let script = format!(
            "s=$(date +%s%N); for _ in $(seq 10); do kubeadm-agent {command} > /dev/null 2>&1; done; echo $((($(date +%s%N) - s) / 10000000))"
        );
        println!("{command}: {} ms", node.sh(&script).trim());
    }
    let started = std::time::Instant::now();
    node.sh("kubeadm-agent leave --yes");
    println!("leave: {} ms", started.elapsed().as_millis());
}

/// How long after `join` starts the status names the cause.
fn causes() {
    let cluster = cluster("bench", Contender::Agent);
    let time = |node: &Node, reason: &str| {
        let started = node.begin();
        node.await_cause(reason, &[]);
        println!("{reason}: {:.1} s", started.elapsed().as_secs_f64());
    };
    let (dropped, mut unknown, flagged) = (cluster.worker(), cluster.worker(), cluster.worker());
    dropped.cut("drop", 6443);
    time(&dropped, "ApiUnreachable");
    unknown.config = unknown.config.replace(lab::TOKEN, &trials::own_token(&unknown));
    time(&unknown, "TokenNotAccepted");
    flagged.layer("flag", "extraArgs: {kubelet: {no-such-flag: x}}");
    time(&flagged, "KubeletUnhealthy");
    let node = cluster.control_plane("cp2");
    node.layer("flag", "extraArgs: {apiServer: {no-such-flag: x}}");
    time(&node, "ControlPlaneUnhealthy");
}

/// The same for the failures from bug reports.
fn reported_causes() {
    let (shared, alone): (Vec<_>, Vec<_>) = causes::CASES.iter().partition(|case| !case.name.starts_with("cp-"));
    let time =
        |case: &causes::Case, cluster: &Cluster| println!("{}: {:.1} s", case.name, case.run(cluster).as_secs_f64());
    let one = cluster("bench", Contender::Agent);
    shared.iter().for_each(|case| time(case, &one));
    drop(one);
    alone.iter().for_each(|case| time(case, &cluster("bench", Contender::Agent)));
}

/// Gives the seconds until a cluster of one runs the new version, and for how many of them its API was not ready.
fn time_upgrade(contender: Contender) -> [f64; 2] {
    use versions::{NEW, OLD, SKIP};
    let cluster = Cluster::empty("bench", OLD, contender);
    cluster.up(|config| config);
    cluster.settle();
    let node = cluster.first();
    versions::stage(&node);
    let mut asked = node.call(&match contender {
        Contender::Plain => format!("kubeadm upgrade apply v{NEW} -y {SKIP} && systemctl restart kubelet"),
        Contender::Agent => format!("kubeadm-agent upgrade v{NEW} {SKIP}"),
    });
    let (started, mut down) = (asked, 0.0);
    while node.ended().is_none() {
        let is_ready = node.try_sh("curl -skm1 https://127.0.0.1:6443/readyz").1 == "ok";
        sleep(seconds(0.2));
        down += if is_ready { 0.0 } else { asked.elapsed().as_secs_f64() };
        asked = std::time::Instant::now();
    }
    assert_eq!(node.exit_code(), 0);
    lab::until("the new kubelet", 0.2, || {
        (node.object()["status"]["nodeInfo"]["kubeletVersion"] == format!("v{NEW}")).then_some(())
    });
    [started.elapsed().as_secs_f64(), down]
}

fn upgrade(runs: usize) {
    let times: Vec<_> = (0..runs).map(|_| CONTENDERS.map(time_upgrade)).collect();
    for (at, name) in ["upgrade", "of that, the API is down"].into_iter().enumerate() {
        row(name, &times.iter().map(|pair| pair.map(|both| both[at])).collect::<Vec<_>>());
    }
}

/// Outages of 90 to 230 s, as workers see while their control plane boots. All wait at once, and end one by one.
fn long_outage(runs: usize) {
    let cluster = cluster("bench", Contender::Agent);
    let begin = |contender| {
        let mut node = cluster.worker();
        if contender == Contender::Plain {
            node.command = node.command.replace("kubeadm-agent", "kubeadm");
        }
        node.cut("refuse", 6443);
        (node.begin(), node)
    };
    let pairs: Vec<_> = (0..runs).map(|_| CONTENDERS.map(begin)).collect();
    let mut turns = (0..).map(|turn| seconds(90.0 + 140.0 * f64::from(turn) / (2 * runs) as f64));
    let mut time = |(began, node): &(std::time::Instant, Node)| {
        sleep(turns.next().unwrap().saturating_sub(began.elapsed()));
        let mended = node.mend();
        (node.joined() - mended).as_secs_f64()
    };
    row("long outage", &pairs.iter().map(|pair| pair.each_ref().map(&mut time)).collect::<Vec<_>>());
}

/// The agent alone, since the fault outlasts the trial's `etcdAPICall`.
fn peers_blocked(runs: usize) {
    for run in 0..runs {
        let took = trial("cp-peers-blocked")(&cluster("bench", Contender::Agent), (run as f64 + 0.5) / runs as f64);
        println!("cp-peers-blocked: joined {:.1} s after the fault", took.as_secs_f64());
    }
}

fn outage() {
    let cluster = cluster("outage", Contender::Agent);
    let nodes = ["refuse", "drop"].map(|manner| (manner, cluster.worker()));
    for (manner, node) in &nodes {
        node.cut(manner, 6443);
        node.begin();
    }
    sleep(seconds(600.0));
    for (manner, node) in &nodes {
        println!("{manner}: {} SYNs in 10 minutes", cluster.lab.run(&["attempts", &node.name]).trim());
        let mended = node.mend();
        println!("{manner}: joined {:.1} s after", (node.joined() - mended).as_secs_f64());
    }
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let runs = words.iter().find_map(|word| word.parse().ok()).unwrap_or(5);
    let parts: Vec<_> = words.iter().filter(|word| word.parse::<usize>().is_err()).collect();
    let is_chosen = |part: &str| parts.is_empty() || parts.iter().any(|word| *word == part);
    let only: Vec<_> =
        parts.iter().copied().filter(|word| FAULTS.contains(&word.as_str()) || *word == "healthy").collect();
    let control_plane = || {
        compare("cp-healthy", runs, |contender, trial, spread| {
            trial(&cluster("bench", contender), spread).as_secs_f64()
        });
    };
    let all: [(_, &dyn Fn()); 11] = [
        ("trials", &|| workers(runs, &only)),
        ("control-plane", &control_plane),
        ("long-outage", &|| long_outage(runs)),
        ("upgrade", &|| upgrade(runs)),
        ("peers-blocked", &|| peers_blocked(runs)),
        ("causes", &causes),
        ("causes", &reported_causes),
        ("requests", &|| requests(runs)),
        ("crowd", &crowd),
        ("footprint", &footprint),
        ("outage", &outage),
    ];
    all.iter().filter(|(name, _)| is_chosen(name)).for_each(|(_, run)| run());
}

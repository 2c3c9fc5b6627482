//! The tests on a real cluster. `tests/lab/README.md` says how to run them.
//!
//! They have their own runner, because workers share one cluster that has to be taken down at the end.

#![allow(clippy::unwrap_used)]

mod causes;
mod containerd;
mod control_plane;
mod crashes;
mod differential;
mod fleet;
mod init;
mod kernel;
mod lab;
mod life;
mod managed;
mod members;
mod mirror;
mod operations;
mod provider;
mod rendering;
mod safety;
mod stock;
mod trials;
mod upgrade;
mod versions;
mod worker;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;

use lab::{Cluster, Contender};

const NEWEST: &str = "1.34.3";
const OLDEST: &str = "1.31.4";

/// What CI runs on the oldest kubeadm, where phases and their order differ.
const ON_OLDEST: [&str; 7] = [
    "healthy",
    "api-lost-mid-join",
    "killed-kubeadm",
    "migrate-agrees",
    "own-like-cluster-api",
    "cp-bad-apiserver-flag",
    "init-with-layers",
];
/// What CI leaves to `--all`, to stay within its time.
const NOT_IN_CI: [&str; 32] = [
    "vm-cut-mid-join",
    "vm-cut-after-success",
    "vm-swap",
    "vm-clock",
    "vm-demo",
    "vm-stock",
    "cp-healthy",
    "cp-two-at-once",
    "cp-peers-blocked",
    "cp-pod-cannot-start",
    "cp-dead-voter",
    "cp-voter-cannot-start",
    "cp-late-and-wrong-inputs",
    "cp-moved-listeners",
    "cp-turns-and-leave",
    "init-reconfigure",
    "own-ipv6",
    "own-external-etcd",
    "own-old-kubeadm",
    "own-version-skew",
    "own-renew",
    "own-upgrade-cluster",
    "own-upgrade-voter-fails",
    "own-upgrade-sweep",
    "own-stock-control-plane",
    "own-stock-wrong-checksum",
    "own-stock-power-cut",
    "own-stock-node-address",
    "own-stock-containerd-2",
    "own-stock-worker",
    "own-stock-proxy",
    "own-stock-upgrade",
];

pub type Scenario = (&'static str, Box<dyn Fn(&Cluster) + Sync>);

pub fn scenario(name: &'static str, run: fn(&Cluster)) -> Scenario {
    (name, Box::new(run))
}

pub fn seed() -> u64 {
    std::env::var("LAB_SEED").map_or(1, |seed| seed.parse().unwrap())
}

/// By its name, a scenario shares a cluster, gets one of its own (`cp-`), or makes its own (`init-`, `own-`, `vm-`).
fn is_alone(name: &str) -> bool {
    ["cp-", "init-", "own-", "vm-"].iter().any(|prefix| name.starts_with(prefix))
}

fn scenarios() -> Vec<Scenario> {
    let spread = fastrand::Rng::with_seed(seed()).f64() / 10.0;
    let trials = trials::TRIALS.map(|(name, trial)| -> Scenario {
        let run = move |cluster: &Cluster| {
            trial(cluster, spread);
        };
        (name, Box::new(run))
    });
    let causes = causes::CASES.map(|case| -> Scenario {
        let name = case.name;
        let run = move |cluster: &Cluster| {
            case.run(cluster);
        };
        (name, Box::new(run))
    });
    [trials.into(), worker::all(), crashes::all(), managed::all(), provider::all(), control_plane::all(), init::all()]
        .into_iter()
        .chain([safety::all(), life::all(), causes.into(), containerd::all(), kernel::all()])
        .flatten()
        .chain(stock::all())
        .chain(upgrade::all())
        .chain(operations::all())
        .chain(fleet::all())
        .chain(rendering::all())
        .chain(differential::all())
        .collect()
}

/// Runs jobs on a few threads, each told its own number.
fn in_lanes<T: Send>(lanes: usize, jobs: Vec<T>, run: impl Fn(usize, T) + Sync) {
    let queue = Mutex::new(jobs.into_iter());
    let next = || queue.lock().unwrap().next();
    std::thread::scope(|scope| {
        for lane in 0..lanes {
            let (next, run) = (&next, &run);
            scope.spawn(move || std::iter::from_fn(next).for_each(|job| run(lane, job)));
        }
    });
}

fn main() -> ExitCode {
    let (flags, prefixes): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word.starts_with('-'));
    let is_ci = prefixes.is_empty() && !flags.contains(&"--all".to_owned());
    let named = std::env::var("LAB_K8S").ok();
    let versions =
        named.as_deref().map_or(if is_ci { vec![NEWEST, OLDEST] } else { vec![NEWEST] }, |version| vec![version]);
    let scenarios = scenarios();
    let is_chosen = |version: &str, name: &str| {
        if !is_ci {
            prefixes.is_empty() || prefixes.iter().any(|prefix| name.starts_with(prefix))
        } else if version == NEWEST {
            !NOT_IN_CI.contains(&name)
        } else {
            ON_OLDEST.contains(&name)
        }
    };
    let results = Mutex::new(Vec::new());
    let record = |version: &str, name: &str, run: &dyn Fn()| {
        let started = Instant::now();
        let has_passed = catch_unwind(AssertUnwindSafe(run)).is_ok();
        println!(
            "{} {name} on {version} ({:.0} s)",
            if has_passed { "ok    " } else { "FAILED" },
            started.elapsed().as_secs_f64()
        );
        results.lock().unwrap().push(has_passed);
    };

    let mut alone = Vec::new();
    for version in versions {
        let (own, shared): (Vec<_>, Vec<_>) =
            scenarios.iter().filter(|(name, _)| is_chosen(version, name)).partition(|(name, _)| is_alone(name));
        alone.extend(own.into_iter().map(|scenario| (version, scenario)));
        if !shared.is_empty() {
            let cluster = Cluster::empty("shared", version, Contender::Agent);
            cluster.up(|config| config);
            in_lanes(4, shared, |_, (name, run)| record(version, name, &|| run(&cluster)));
        }
    }
    let (emulated, alone): (Vec<_>, Vec<_>) = alone.into_iter().partition(|(_, (name, _))| name.starts_with("vm-"));
    in_lanes(3, alone, |lane, (version, (name, run))| {
        record(version, name, &|| {
            let first_version = if name.starts_with("own-upgrade") { versions::OLD } else { version };
            let cluster = Cluster::empty(&format!("lane{lane}"), first_version, Contender::Agent);
            if name.starts_with("cp-") {
                cluster.up(|config| config);
            }
            run(&cluster);
        });
    });

    // Emulation takes all the cores, so these run last, and one at a time.
    for (version, (name, run)) in emulated {
        record(version, name, &|| run(&Cluster::empty("vm", version, Contender::Agent)));
    }

    let results = results.into_inner().unwrap();
    let failed = results.iter().filter(|has_passed| !**has_passed).count();
    println!("{} passed, {failed} failed", results.len() - failed);
    ExitCode::from(u8::from(failed > 0 || results.is_empty()))
}

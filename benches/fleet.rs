//! A simulation: 5,000 nodes on a paused clock, against a model API server that comes back after an outage.
//!
//! The agent's pauses come from its real `Pace`. All else is a model; `docs/benchmarks.md` lists its assumptions.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kubeadm_agent::net::http::{Error, Fault};
use kubeadm_agent::net::pace::{Pace, after_throttled_report};
use tokio::time::{Instant, sleep};

const NODES: u64 = 5000;
const BOOT_WINDOW: Duration = Duration::from_secs(10);
/// Requests a second. Past that the server answers 429 with `Retry-After: 1`, as priority and fairness does.
const CAPACITY: u32 = 500;
/// These counts are those of `cargo bench --bench recovery -- requests`.
const KUBEADM_REQUESTS: u32 = 6;
const KUBELET_REQUESTS: u32 = 50;
/// cluster-info, the Node and the kubelet's config.
const GATE_REQUESTS: u32 = 3;
/// The watch for the Node.
const VERIFY_REQUESTS: u32 = 1;
/// The Node, an Event and the condition. These follow the sentinel.
const REPORT_REQUESTS: u32 = 3;
const SECOND: Duration = Duration::from_secs(1);

struct Server {
    back_at: Instant,
    /// By tenths of a second since it came back.
    arrivals: Mutex<BTreeMap<u128, u32>>,
}

impl Server {
    async fn request(&self) -> Result<(), Error> {
        let since = Instant::now().checked_duration_since(self.back_at).ok_or_else(|| Error::new(Fault::Tcp, ""))?;
        let count =
            *self.arrivals.lock().unwrap().entry(since.as_millis() / 100).and_modify(|count| *count += 1).or_insert(1);
        sleep(Duration::from_millis(20)).await;
        if count <= CAPACITY / 10 {
            Ok(())
        } else {
            Err(Error { retry_after: Some(SECOND), ..Error::new(Fault::Status(429), "") })
        }
    }

    /// client-go sends a request again after `Retry-After`, and kubeadm polls every 5 s for a server that is down.
    async fn as_client_go(&self, requests: u32) {
        for _ in 0..requests {
            while let Err(error) = self.request().await {
                sleep(error.retry_after.unwrap_or(5 * SECOND)).await;
            }
        }
    }

    async fn as_report(&self, requests: u32, random: &mut fastrand::Rng) {
        for _ in 0..requests {
            while self.request().await.is_err() {
                sleep(after_throttled_report(random.u64(..))).await;
            }
        }
    }

    async fn as_agent(&self, requests: u32, pace: &mut Pace) {
        for _ in 0..requests {
            while let Err(error) = self.request().await {
                sleep(pace.after(Some(&error), Duration::ZERO)).await;
            }
        }
    }
}

async fn node(server: Arc<Server>, number: u64, has_agent: bool) -> Instant {
    let mut random = fastrand::Rng::with_seed(number);
    let (mut pace, agents) = (Pace::new(random.u64(..)), |requests| if has_agent { requests } else { 0 });
    sleep(BOOT_WINDOW.mul_f64(number as f64 / NODES as f64)).await;
    server.as_agent(agents(GATE_REQUESTS), &mut pace).await;
    server.as_client_go(KUBEADM_REQUESTS + KUBELET_REQUESTS).await;
    server.as_agent(agents(VERIFY_REQUESTS), &mut pace).await;
    let joined = Instant::now();
    server.as_report(agents(REPORT_REQUESTS), &mut random).await;
    joined
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() {
    println!("| Outage | Contender | Peak requests/s | Requests in all | Seconds until all have joined |");
    for (minutes, has_agent) in [1, 5, 30].into_iter().flat_map(|minutes| [(minutes, false), (minutes, true)]) {
        let server = Arc::new(Server { back_at: Instant::now() + SECOND * 60 * minutes, arrivals: Mutex::default() });
        let nodes: tokio::task::JoinSet<_> = (0..NODES).map(|number| node(server.clone(), number, has_agent)).collect();
        let last = nodes.join_all().await.into_iter().max().unwrap();
        let mut by_second = BTreeMap::<_, u32>::new();
        server
            .arrivals
            .lock()
            .unwrap()
            .iter()
            .for_each(|(tenth, count)| *by_second.entry(tenth / 10).or_default() += count);
        let (peak, all) = (by_second.values().max().unwrap(), by_second.values().sum::<u32>());
        println!(
            "| {minutes} min | {} | {peak} | {all} | {} |",
            if has_agent { "agent" } else { "kubeadm" },
            (last - server.back_at).as_secs()
        );
    }
}

//! The kubelet: its identity, its health and its last words.

use std::time::Duration;

use serde_json::Value as Json;
use tokio::time::{Instant, sleep};

use crate::base::failure::{Failure, Reason, Result};
use crate::base::{address, logs};
use crate::format::merge::{EnvFlag, kubelet_env_flags};
use crate::format::yaml::{self, Node};
use crate::host::systemd::{KUBELET, Systemd, Unit};
use crate::host::{Root, fs, machine, paths};
use crate::net::http::{self, Client, Tls};
use crate::net::kube::{self, Kubeconfig};
use crate::net::obstacle::Obstacle;
use crate::net::pki;
use crate::net::proxy::Proxies;

const DEVICE_PLUGIN_SOCKET: &str = "/var/lib/kubelet/device-plugins/kubelet.sock";
const PROVEN_AFTER_A_CRASH: Duration = Duration::from_secs(10);
/// A kubelet that has run this long has started, even if its socket is elsewhere.
const LONGEST_START: Duration = Duration::from_secs(60);

/// kubelet.conf is written before there is a certificate, so only one with an identity counts.
pub fn credentials(root: &Root) -> Option<Kubeconfig> {
    Kubeconfig::load(root, paths::KUBELET_CONF).filter(|config| config.identity.is_some())
}

pub fn node_name(root: &Root) -> String {
    credentials(root).and_then(|own| own.node_name()).unwrap_or_else(machine::hostname)
}

/// A client with the kubelet's credentials, and the name of its node.
pub fn client(root: &Root, proxies: &Proxies) -> Result<(Client, String), Obstacle> {
    let unusable = |why: String| Failure::new(Reason::KubeletCertificateUnusable, format!("the kubelet's {why}"));
    let lost = if root.at(paths::KUBELET_CONF).exists() { paths::KUBELET_CERT } else { paths::KUBELET_CONF };
    let config = credentials(root)
        .ok_or_else(|| unusable(format!("client certificate is lost: {lost} is missing or damaged")))?;
    let validity = config.identity.as_deref().and_then(pki::validity);
    if let Some(validity) = validity.filter(|validity| validity.end < jiff::Timestamp::now()) {
        return Err(unusable(format!("client certificate expired on {}", validity.end)).into());
    }
    let name = config.node_name().unwrap_or_else(machine::hostname);
    Ok((config.client(proxies).map_err(|error| Obstacle::api(&config.server, error))?, name))
}

/// Makes one call with the kubelet's credentials. `call` also gets the name of its node.
pub async fn call_api<T>(
    root: &Root,
    proxies: &Proxies,
    call: impl AsyncFnOnce(&Client, &str) -> Result<T, http::Error>,
) -> Result<T> {
    let (client, name) = client(root, proxies).map_err(|obstacle| obstacle.failure)?;
    call(&client, &name).await.map_err(|error| Obstacle::api(&client.authority(), error).failure)
}

/// Only a kubelet of this very boot reports this boot ID, so a Node that an earlier machine left does not pass.
pub fn is_of_this_boot(root: &Root, node: &Json) -> bool {
    node["status"]["nodeInfo"]["bootID"] == machine::boot_id(root).as_str()
}

/// A Node from earlier in this boot is `Unknown` until the present kubelet posts its status.
pub fn has_posted(root: &Root, node: &Json) -> bool {
    is_of_this_boot(root, node) && kube::condition(node, "Ready").is_none_or(|ready| ready["status"] != "Unknown")
}

/// Whether kubeadm has written what the kubelet needs to start.
pub fn is_configured(root: &Root) -> bool {
    let exists = |path| root.at(path).exists();
    exists(paths::KUBELET_FLAGS)
        && exists(paths::KUBELET_CONFIG)
        && (exists(paths::BOOTSTRAP_CONF) || exists(paths::KUBELET_CONF))
}

/// The kubelet's flags and config, as it reads them when it starts.
pub struct Settings {
    flags: Vec<EnvFlag>,
    config: Node,
}

impl Settings {
    pub fn read(root: &Root) -> Self {
        let text = |path| fs::peek(&root.follow(path)).unwrap_or_default();
        let files = [paths::KUBELET_FLAGS].into_iter().chain(paths::KUBELET_DEFAULTS);
        Self {
            flags: files.flat_map(|path| kubelet_env_flags(path, &text(path)).unwrap_or_default()).collect(),
            config: yaml::parse("", &text(paths::KUBELET_CONFIG))
                .unwrap_or_default()
                .into_iter()
                .next()
                .unwrap_or_default(),
        }
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags.iter().rfind(|given| given.name == name).map(|given| given.value.as_str())
    }

    fn get(&self, flag: &str, field: &str) -> Option<&str> {
        self.flag(flag).or(self.config.get_str(field))
    }

    pub fn runtime_endpoint(&self) -> Option<&str> {
        self.get("container-runtime-endpoint", "containerRuntimeEndpoint")
    }

    pub fn registers_node(&self) -> bool {
        self.get("register-node", "registerNode") != Some("false")
    }

    /// And keeps it in the usual place.
    pub fn signs_own_serving_certificate(&self) -> bool {
        self.get("rotate-server-certificates", "serverTLSBootstrap").is_none_or(|is_on| is_on == "false")
            && self.get("tls-cert-file", "tlsCertFile").is_none_or(str::is_empty)
            && self.flag("cert-dir").is_none()
    }

    pub fn node_ips(&self) -> &str {
        self.get("node-ip", "nodeIP").unwrap_or_default()
    }

    /// Nothing if the health port is turned off.
    fn health_url(&self) -> Option<String> {
        let ip = self
            .get("healthz-bind-address", "healthzBindAddress")
            .and_then(address::ip)
            .filter(|ip| !ip.is_unspecified());
        let port = self.get("healthz-port", "healthzPort").unwrap_or("10248");
        (port != "0").then(|| format!("http://{}:{port}/healthz", ip.map_or("127.0.0.1".to_owned(), address::host)))
    }
}

/// Whether the kubelet runs at this moment. One that is about to crash passes.
pub async fn check(root: &Root) -> Result<()> {
    let Some(url) = Settings::read(root).health_url() else {
        return if has_started(root) { Ok(()) } else { Err(unhealthy("the kubelet is not running")) };
    };
    let get = async { Client::new(&url, &Tls::default(), &Proxies::default())?.get("").await };
    get.await.map(drop).map_err(|error| unhealthy(&format!("the kubelet does not answer at {url}: {error}")))
}

/// Whether the kubelet runs, and is past the point where a bad setting makes it exit.
pub async fn check_stays_up(root: &Root) -> Result<()> {
    let (answers, unit) = tokio::join!(check(root), unit(root));
    let Some(unit) = unit else { return answers };
    // The socket is much cheaper to ask than systemd, so the last moment of a start is waited out here.
    let asked = Instant::now();
    while answers.is_ok()
        && unit.uptime < LONGEST_START
        && !has_started(root)
        && asked.elapsed() < Duration::from_secs(1)
    {
        sleep(Duration::from_millis(10)).await;
    }
    why_not_up(&unit, has_started(root)).map_or(answers, |why| Err(unhealthy(&why)))
}

/// The kubelet answers on its health port, and even registers its Node, before it sets up its cgroups, which is where
/// most bad settings stop it. It opens this socket after that.
fn has_started(root: &Root) -> bool {
    std::os::unix::net::UnixStream::connect(root.follow(DEVICE_PLUGIN_SOCKET)).is_ok()
}

fn why_not_up(unit: &Unit, has_started: bool) -> Option<String> {
    if unit.sub_state != "running" {
        Some(format!("kubelet.service is {} ({})", unit.active_state, unit.sub_state))
    } else if unit.restarts > 0 && unit.uptime < PROVEN_AFTER_A_CRASH {
        Some("the kubelet has only just started again after a crash".to_owned())
    } else if !has_started && unit.uptime < LONGEST_START {
        Some("the kubelet is still starting".to_owned())
    } else {
        None
    }
}

fn unhealthy(message: &str) -> Failure {
    Failure::new(Reason::KubeletUnhealthy, message)
}

/// Whether the kubelet has exited, and waits to be started again.
pub async fn is_down(root: &Root) -> bool {
    unit(root).await.is_some_and(|unit| unit.has_crashed())
}

/// Whether nothing is going to start the kubelet.
pub async fn is_stopped(root: &Root) -> bool {
    unit(root).await.is_none_or(|unit| !unit.has_job && ["inactive", "failed"].contains(&unit.active_state.as_str()))
}

async fn unit(root: &Root) -> Option<Unit> {
    Systemd::of(root)?.unit(KUBELET).await.ok().filter(|unit| unit.is_loaded)
}

/// Why the kubelet exited, if it has. A start from before its files were written says nothing about them.
pub async fn crash(root: &Root) -> Option<Failure> {
    let unit = unit(root).await.filter(Unit::has_crashed)?;
    let files = [paths::KUBELET_CONFIG, paths::KUBELET_FLAGS, paths::BOOTSTRAP_CONF];
    let mut ages = files.iter().filter_map(|path| root.at(path).metadata().ok()?.modified().ok()?.elapsed().ok());
    if unit.active_state != "failed" && ages.any(|age| age < unit.uptime) {
        return None;
    }
    let error = logs::last_error(&Systemd::of(root)?.journal(KUBELET, 60, "cat").await);
    let failure = unhealthy(&format!("the kubelet exited: {error}"));
    let is_swap = error.contains("running with swap on");
    Some(if is_swap {
        failure.hint("turn swap off, or set failSwapOn: false in a KubeletConfiguration")
    } else {
        failure
    })
}

/// The latest error of the running kubelet for whose line `is_about_it` holds.
pub async fn logged_error(root: &Root, is_about_it: impl Fn(&str) -> bool) -> Option<String> {
    let log = Systemd::of(root)?.journal(KUBELET, 300, "cat").await;
    let mut lines = log.lines().rev().take_while(|line| !line.starts_with("Started "));
    lines.find(|line| logs::is_klog(line, 'E') && is_about_it(line)).map(logs::decisive_part)
}

/// Waits for the kubelet to pass `check`, and no longer than it takes to crash.
pub async fn wait_for(root: &Root, check: impl AsyncFn(&Root) -> Result<()>, limit: Duration) -> Result<()> {
    let started = Instant::now();
    loop {
        let Err(failure) = check(root).await else { return Ok(()) };
        if let Some(failure) = crash(root).await.or((started.elapsed() > limit).then_some(failure)) {
            return Err(failure);
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// Ends the kubelet's own backoff. Its containers keep running.
pub async fn restart(root: &Root, why: &str) {
    let Some(systemd) = Systemd::of(root) else { return };
    tracing::info!("restarting the kubelet: {why}");
    if let Err(failure) = systemd.restart(KUBELET).await {
        tracing::warn!("{}", failure.message);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kubelet_is_up_once_it_is_past_its_start_and_any_crash() {
        for (sub_state, restarts, seconds, has_started, is_up) in [
            ("running", 0, 0, true, true),
            ("running", 0, 59, false, false),
            ("running", 0, 60, false, true),
            ("running", 3, 2, true, false),
            ("running", 3, 10, true, true),
            ("dead", 0, 100, true, false),
            ("auto-restart", 1, 100, false, false),
        ] {
            let unit =
                Unit { sub_state: sub_state.into(), restarts, uptime: Duration::from_secs(seconds), ..Unit::default() };
            assert_eq!(why_not_up(&unit, has_started).is_none(), is_up, "{unit:?}");
        }
    }
}

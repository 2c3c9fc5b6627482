//! The kubelet: its identity, its health and its last words.

use std::time::Duration;

use crate::failure::{Failure, Reason, Result, presentable};
use crate::host::systemd::{KUBELET, Systemd};
use crate::host::{Root, fs, paths};
use crate::net::http::{Client, Tls};
use crate::net::kube::Kubeconfig;
use crate::net::proxy::Proxies;
use crate::yaml::{self, Node};

/// kubelet.conf is written before there is a certificate, so only one with an identity counts.
pub fn credentials(root: &Root) -> Option<Kubeconfig> {
    Kubeconfig::load(root, paths::KUBELET_CONF).filter(|config| config.identity.is_some())
}

/// Whether kubeadm has written what the kubelet needs to start.
pub fn is_configured(root: &Root) -> bool {
    let exists = |path| root.at(path).exists();
    exists(paths::KUBELET_FLAGS)
        && exists(paths::KUBELET_CONFIG)
        && (exists(paths::BOOTSTRAP_CONF) || exists(paths::KUBELET_CONF))
}

/// Nothing if the kubelet's health port is turned off.
fn health_url(root: &Root) -> Option<String> {
    let config = yaml::parse("", &fs::peek(&root.at(paths::KUBELET_CONFIG)).unwrap_or_default()).unwrap_or_default();
    let flags = [paths::KUBELET_FLAGS, "/etc/default/kubelet", "/etc/sysconfig/kubelet"]
        .map(|path| fs::peek(&root.at(path)).unwrap_or_default())
        .join("\n");
    let setting = |flag, field| {
        let by_flag = flags.rsplit_once(flag).and_then(|(_, rest)| rest.split([' ', '"', '\n']).next());
        by_flag.or(config.first().and_then(|config: &Node| config.get_str(field)))
    };
    let ip = setting("--healthz-bind-address=", "healthzBindAddress")
        .and_then(crate::address::ip)
        .filter(|ip| !ip.is_unspecified());
    let port = setting("--healthz-port=", "healthzPort").unwrap_or("10248");
    (port != "0").then(|| format!("http://{}:{port}/healthz", ip.map_or("127.0.0.1".to_owned(), crate::address::host)))
}

pub async fn check(root: &Root) -> Result<()> {
    let Some(url) = health_url(root) else { return Ok(()) };
    let get = async { Client::new(&url, &Tls::default(), &Proxies::default())?.get("").await };
    get.await.map(drop).map_err(|error| {
        Failure::new(Reason::KubeletUnhealthy, format!("the kubelet does not answer at {url}: {error}"))
    })
}

/// Why the kubelet exited, if systemd says that it has.
pub async fn crash(root: &Root) -> Option<Failure> {
    let systemd = Systemd::of(root)?;
    let unit = systemd.unit(KUBELET).await.ok()?;
    let message = match () {
        () if !unit.is_loaded => "there is no kubelet.service".to_owned(),
        () if unit.has_crashed() => {
            format!("the kubelet exited: {}", last_error(&systemd.journal(KUBELET, 60, "cat").await))
        }
        () => return None,
    };
    Some(Failure::new(Reason::KubeletUnhealthy, message))
}

/// The kubelet's latest error that mentions `topic`, fit to end a message; empty if there is none.
pub async fn complaint(root: &Root, topic: &str) -> String {
    let Some(systemd) = Systemd::of(root) else { return String::new() };
    let log = systemd.journal(KUBELET, 200, "cat").await;
    let line = log.lines().rfind(|line| line.starts_with('E') && line.contains(topic));
    line.map(|line| format!("; the kubelet says {}", presentable(last_error(line)))).unwrap_or_default()
}

/// Waits for the kubelet to answer, and no longer than it takes to crash.
pub async fn await_health(root: &Root, limit: Duration) -> Result<()> {
    let started = tokio::time::Instant::now();
    loop {
        let Err(failure) = check(root).await else { return Ok(()) };
        if let Some(failure) = crash(root).await.or((started.elapsed() > limit).then_some(failure)) {
            return Err(failure);
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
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

/// The line of a Kubernetes component's or etcd's log that best says why it stopped, without time and process ID.
pub fn last_error(log: &str) -> &str {
    let is_klog =
        |line: &str, level| line.starts_with(level) && line.get(1..5).is_some_and(|date| date.parse::<u16>().is_ok());
    let markers = [
        "command failed",
        "\"level\":\"fatal\"",
        "\"level\":\"panic\"",
        "flag provided but not defined",
        "invalid value",
        "Failed at step",
    ];
    let is_fatal = |line: &&str| {
        markers.iter().any(|marker| line.contains(marker))
            || line.starts_with("Error: ")
            || line.starts_with("panic: ")
            || is_klog(line, 'F')
    };
    let is_error =
        |line: &&str| is_klog(line, 'E') || line.contains("\"level\":\"error\"") || line.contains("\"error\":");
    let is_start = |line: &&str| line.starts_with("Started ") || line.starts_with("Starting ");
    let is_own = |line: &&str| !line.contains(".service") || line.contains("Control process exited");
    let lines = || log.lines().rev().take_while(|line| !is_start(line)).filter(|line| !line.trim().is_empty());
    let line = lines().find(is_fatal).or_else(|| lines().find(is_error)).or_else(|| lines().find(is_own));
    let line = line.or_else(|| lines().next()).unwrap_or("it logged nothing");
    let klog_text = line.split_once("] ").filter(|_| is_klog(line, 'E') || is_klog(line, 'F')).map(|(_, text)| text);
    let json_text = line.find("\"msg\":").map(|at| line[at..].split(",\"stacktrace\"").next().unwrap_or(line));
    klog_text.or(json_text).unwrap_or(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_error_is_that_of_the_latest_start() {
        let log = "E0102 13:05:37.8 1 run.go:72] \"command failed\" err=\"no config.yaml\"\nStarted kubelet.service.\n\
                   E0102 13:05:57.8 2 kubelet.go:1] \"Failed to start ContainerManager\"\nkubelet.service: Main process exited";
        assert_eq!(last_error(log), "\"Failed to start ContainerManager\"");
        let unstarted = format!("{log}\nStarting a.service...\na: bad config\nFailed to start a.service.");
        assert_eq!(last_error(&unstarted), "a: bad config");
        assert_eq!(
            last_error("flag provided but not defined: -x\nUsage:\n etcd [flags]"),
            "flag provided but not defined: -x"
        );
        assert_eq!(
            last_error(r#"{"level":"fatal","ts":"1","msg":"m","error":"e","stacktrace":"s"}"#),
            r#""msg":"m","error":"e""#
        );
    }
}

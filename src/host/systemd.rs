//! Asks and tells the service manager.

use std::time::Duration;

use nix::time::ClockId;

use super::Root;
use super::process::Command;
use crate::base::failure::Result;

pub const AGENT: &str = "kubeadm-agent.service";
pub const KUBELET: &str = "kubelet.service";

/// Longer than systemd's own limits for a stop and a start.
const JOB_LIMIT: Duration = Duration::from_secs(200);
const QUERY_LIMIT: Duration = Duration::from_secs(10);

/// There is one only if systemd runs the machine that the root stands for.
#[derive(Clone, Copy)]
pub struct Systemd(());

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unit {
    pub is_loaded: bool,
    pub active_state: String,
    pub sub_state: String,
    /// New each time it starts.
    pub invocation: String,
    pub main_pid: String,
    /// By systemd, since someone last started it.
    pub restarts: u32,
    /// Since it was last started, even if it has exited.
    pub uptime: Duration,
    /// Whether a start or a stop is queued.
    pub has_job: bool,
}

/// How systemd will start a service.
#[derive(Clone, Debug, Default)]
pub struct Service {
    pub load_state: String,
    /// Its files have changed since systemd read them.
    pub needs_reload: bool,
    pub program: String,
    /// With its variables not yet expanded.
    pub command_line: String,
    pub environment: String,
    /// Each with whether it must exist.
    pub environment_files: Vec<(String, bool)>,
}

struct Properties(String);

impl Properties {
    fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.lines().filter_map(move |line| line.strip_prefix(name)?.strip_prefix('='))
    }

    fn get(&self, name: &str) -> &str {
        self.all(name).next().unwrap_or_default()
    }
}

impl Unit {
    /// Whether it has failed, or is waiting to be started again.
    pub fn has_crashed(&self) -> bool {
        self.active_state == "failed" || self.sub_state.starts_with("auto-restart")
    }
}

/// The name of a timer, and of the service that it starts.
fn guard_of(unit: &str) -> String {
    format!("kubeadm-agent-holds-{}", unit.trim_end_matches(".service"))
}

impl Systemd {
    pub fn of(root: &Root) -> Option<Self> {
        (root.is_real() && sd_notify::booted().unwrap_or(false)).then_some(Self(()))
    }

    pub async fn control(self, args: &[&str]) -> Result<()> {
        Command::new("systemctl", args).output(JOB_LIMIT).await.map(drop)
    }

    pub async fn restart(self, unit: &str) -> Result<()> {
        self.control(&["restart", "--", unit]).await
    }

    /// Stops a unit until `release`. Should that not come within `limit`, `guard` is run, and the unit starts when that
    /// has ended.
    pub async fn hold(self, unit: &str, limit: Duration, guard: &[&str]) -> Result<()> {
        if !self.is_held(unit).await? {
            let options = [
                format!("--unit={}", guard_of(unit)),
                format!("--on-active={}", limit.as_secs()),
                format!("--property=ExecStopPost=systemctl start --no-block {unit}"),
            ];
            let more = ["--collect", "--timer-property=AccuracySec=1", "--timer-property=RemainAfterElapse=no", "--"];
            let words = options.iter().map(String::as_str).chain(more).chain(guard.iter().copied());
            Command::new("systemd-run", words).output(QUERY_LIMIT).await?;
        }
        self.control(&["stop", "--", unit]).await
    }

    /// A timer is active until the service that it has started has ended.
    pub async fn is_held(self, unit: &str) -> Result<bool> {
        Ok(self.unit(&format!("{}.timer", guard_of(unit))).await?.active_state == "active")
    }

    /// Does nothing to a unit that is not held.
    pub async fn release(self, unit: &str) -> Result<()> {
        if !self.is_held(unit).await? {
            return Ok(());
        }
        self.control(&["start", "--", unit]).await?;
        self.control(&["stop", "--", &format!("{}.*", guard_of(unit))]).await
    }

    async fn show(self, unit: &str, properties: &str) -> Result<Properties> {
        let args = ["show", "--property", properties, "--", unit];
        Command::new("systemctl", args).output(QUERY_LIMIT).await.map(Properties)
    }

    pub async fn unit(self, name: &str) -> Result<Unit> {
        let starts = ["ConditionTimestampMonotonic", "ExecMainStartTimestampMonotonic"];
        let shown = self
            .show(
                name,
                &format!("LoadState,ActiveState,SubState,InvocationID,MainPID,NRestarts,Job,{}", starts.join(",")),
            )
            .await?;
        let now = ClockId::CLOCK_MONOTONIC.now().map_or(Duration::ZERO, Duration::from);
        let started = starts.iter().filter_map(|name| shown.get(name).parse().ok()).max().unwrap_or(0);
        Ok(Unit {
            is_loaded: shown.get("LoadState") == "loaded",
            active_state: shown.get("ActiveState").to_owned(),
            sub_state: shown.get("SubState").to_owned(),
            invocation: shown.get("InvocationID").to_owned(),
            main_pid: shown.get("MainPID").to_owned(),
            restarts: shown.get("NRestarts").parse().unwrap_or(0),
            uptime: now.saturating_sub(Duration::from_micros(started)),
            has_job: !["", "0"].contains(&shown.get("Job")),
        })
    }

    pub async fn service(self, name: &str) -> Result<Service> {
        let shown = self.show(name, "LoadState,NeedDaemonReload,ExecStart,Environment,EnvironmentFiles").await?;
        let start = shown.get("ExecStart");
        let field = |name| start.split(" ; ").find_map(|field| Some(field.split_once(name)?.1.to_owned()));
        let file = |line: &str| line.rsplit_once(" (").map(|(path, rest)| (path.to_owned(), rest.contains("=no")));
        Ok(Service {
            load_state: shown.get("LoadState").to_owned(),
            needs_reload: shown.get("NeedDaemonReload") == "yes",
            program: field("path=").unwrap_or_default(),
            command_line: field("argv[]=").unwrap_or_default(),
            environment: shown.get("Environment").to_owned(),
            environment_files: shown.all("EnvironmentFiles").filter_map(file).collect(),
        })
    }

    /// The last lines of a unit's log, or why there are none. `style` is one of journalctl's output modes.
    pub async fn journal(self, unit: &str, lines: usize, style: &str) -> String {
        let args = [
            format!("--unit={unit}"),
            format!("--lines={lines}"),
            format!("--output={style}"),
            "--no-pager".into(),
            "--quiet".into(),
        ];
        Command::new("journalctl", args).output(QUERY_LIMIT).await.unwrap_or_else(|failure| failure.message)
    }
}

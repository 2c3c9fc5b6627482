//! Makes a plan's changes so that a crash at any point is finished, or a failure undone.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::plan::{self, Plan};
use super::record::{Applied, Bytes, Record, Snapshot, Undo};
use super::spec::Specs;
use crate::failure::{Failure, Reason, Result};
use crate::host::fs::{self, Access, Lock};
use crate::host::systemd::{KUBELET, Systemd};
use crate::host::{Root, paths};
use crate::node::kubelet;
use crate::store;

/// A unit that fails on its config does so well within this.
const SETTLING: Duration = Duration::from_secs(1);
const KUBELET_START: Duration = Duration::from_secs(60);

/// The managed files of a node or an image.
pub struct Files<'a> {
    pub(super) root: &'a Root,
    pub(super) record: Record,
    _lock: Option<Lock>,
}

impl<'a> Files<'a> {
    /// For planning: takes no lock and writes nothing.
    pub fn read(root: &'a Root) -> Result<Self> {
        let mut files = Self { root, record: store::load(root, store::APPLIED)?.unwrap_or_default(), _lock: None };
        // A write that a crash prevented must not be remembered as made.
        for (path, mut undo) in std::mem::take(&mut files.record.pending) {
            let digest = files.snapshot(&path)?.as_ref().map(Snapshot::digest);
            let latest = undo.latest.take();
            let step = latest.as_deref().unwrap_or(&undo);
            let is_unwritten = digest != undo.target && digest == step.file.as_ref().map(Snapshot::digest);
            if is_unwritten {
                files.remember(&path, step.applied.clone());
            }
            if !is_unwritten || latest.is_some() {
                files.record.pending.insert(path, Undo { target: digest, ..undo });
            }
        }
        Ok(files)
    }

    pub async fn lock(root: &'a Root) -> Result<Self> {
        let lock = store::lock(root, "files").await?;
        Ok(Self { _lock: Some(lock), ..Self::read(root)? })
    }

    pub(super) fn snapshot(&self, path: &Path) -> Result<Option<Snapshot>> {
        let path = self.root.follow(path);
        let Ok(metadata) = path.metadata() else { return fs::read(&path).map(|_| None) };
        if !metadata.is_file() {
            return Err(Failure::config(format!("{} is not a regular file", path.display())));
        }
        Ok(fs::read_input(&path)?.map(|bytes| Snapshot { bytes: Bytes(bytes), access: Access::of(&metadata) }))
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.record.files.keys()
    }

    pub fn owed_restarts(&self) -> &BTreeSet<String> {
        &self.record.owed_restarts
    }

    /// Plans for these specs and for every file that they no longer name.
    pub fn plan(&self, specs: &Specs, is_foreign: bool) -> Result<Plan> {
        self.plan_paths(specs.keys().chain(self.paths()).collect(), specs, is_foreign)
    }

    pub(super) fn plan_paths(&self, paths: BTreeSet<&PathBuf>, specs: &Specs, is_foreign: bool) -> Result<Plan> {
        let change = |path: &PathBuf| {
            plan::change(path, specs.get(path), self.record.files.get(path), self.snapshot(path)?, is_foreign)
        };
        Ok(Plan { changes: paths.into_iter().filter_map(|path| change(path).transpose()).collect::<Result<_>>()? })
    }

    /// Gives the units that it restarted.
    pub async fn apply(&mut self, plan: &Plan) -> Result<Vec<String>> {
        plan.check()?;
        let untouched = self.record.clone();
        self.record.owed_restarts.extend(plan.restarts());
        for change in &plan.changes {
            let applied = self.remember(&change.path, change.applied.clone());
            if change.writes() {
                let step = Undo {
                    file: change.before.clone(),
                    applied,
                    latest: None,
                    target: change.after.as_ref().map(Snapshot::digest),
                };
                let undo = match self.record.pending.remove(&change.path) {
                    Some(first) => Undo { target: step.target.clone(), latest: Some(Box::new(step)), ..first },
                    None => step,
                };
                self.record.pending.insert(change.path.clone(), undo);
            }
        }
        if self.record == untouched && untouched.pending.is_empty() && untouched.owed_restarts.is_empty() {
            return Ok(Vec::new());
        }
        self.save()?;
        self.write_all(plan)?;
        let restarted = match self.restart_owed().await {
            Ok(restarted) => Ok(restarted),
            Err(failure) => self.roll_back().await.and(Err(failure)),
        };
        self.record.pending.clear();
        self.record.owed_restarts.clear();
        self.save()?;
        restarted
    }

    pub(super) fn remember(&mut self, path: &Path, applied: Option<Applied>) -> Option<Applied> {
        match applied {
            Some(applied) => self.record.files.insert(path.to_owned(), applied),
            None => self.record.files.remove(path),
        }
    }

    pub(super) fn save(&self) -> Result<()> {
        store::save(self.root, store::APPLIED, &self.record)
    }

    fn write_all(&self, plan: &Plan) -> Result<()> {
        for change in plan.changes.iter().filter(|change| change.writes()) {
            if self.snapshot(&change.path)? != change.before {
                return Err(Failure::host(format!("{} changed while the agent was at work", change.path.display()))
                    .hint("run it again"));
            }
            let inside = change.path.iter().filter(|part| !["/", ".."].iter().any(|special| part == special));
            let backup = self.root.at(Path::new(paths::STATE_DIR).join("backups").join(inside.collect::<PathBuf>()));
            if let Some(original) =
                change.applied.as_ref().and_then(|applied| applied.base.as_ref()).filter(|_| !backup.exists())
            {
                fs::write(&backup, &original.bytes.0, Access::PRIVATE)?;
            }
            tracing::info!("{} {}", if change.after.is_some() { "writing" } else { "removing" }, change.path.display());
            self.put(&change.path, change.after.as_ref())?;
        }
        Ok(())
    }

    fn put(&self, path: &Path, file: Option<&Snapshot>) -> Result<()> {
        let path = self.root.follow(path);
        path.parent().map_or(Ok(()), fs::sweep)?;
        file.map_or_else(|| fs::remove(&path), |file| fs::write(&path, &file.bytes.0, file.access))
    }

    /// The kubelet goes last, since it needs the others. Before a join it is left to kubeadm.
    async fn restart_owed(&self) -> Result<Vec<String>> {
        let Some(systemd) = Systemd::of(self.root) else { return Ok(Vec::new()) };
        let mut units: Vec<_> = self.record.owed_restarts.iter().cloned().collect();
        units.retain(|unit| unit != KUBELET || kubelet::credentials(self.root).is_some());
        units.sort_by_key(|unit| unit == KUBELET);
        if self.record.pending.keys().any(|path| path.to_string_lossy().contains("/systemd/system/")) {
            systemd.control(&["daemon-reload"]).await?;
        }
        let mut first_failure = None;
        for unit in &units {
            tracing::info!("restarting {unit}");
            if let Err(why) = self.restart(systemd, unit).await {
                first_failure
                    .get_or_insert(Failure::new(Reason::RestartFailed, format!("{unit} did not come back: {why}")));
            }
        }
        first_failure.map_or(Ok(units), Err)
    }

    async fn restart(&self, systemd: Systemd, unit: &str) -> Result<(), String> {
        // A unit that has hit its start limit refuses to start, even with good files.
        let _ = systemd.control(&["reset-failed", "--", unit]).await;
        let settled = async {
            systemd.restart(unit).await?;
            if unit == KUBELET {
                kubelet::await_health(self.root, KUBELET_START).await?;
            }
            let started = systemd.unit(unit).await?;
            tokio::time::sleep(SETTLING).await;
            let now = systemd.unit(unit).await?;
            Ok::<_, Failure>(
                !now.has_crashed() && (now.invocation == started.invocation || now.active_state == "inactive"),
            )
        };
        match settled.await {
            Ok(true) => Ok(()),
            Err(failure) if failure.reason == Reason::KubeletUnhealthy || failure.message.contains("not found") => {
                Err(failure.message)
            }
            _ => Err(kubelet::last_error(&systemd.journal(unit, 30, "cat").await).to_owned()),
        }
    }

    async fn roll_back(&mut self) -> Result<()> {
        for (path, undo) in self.record.pending.clone() {
            tracing::warn!("restoring {}", path.display());
            self.put(&path, undo.file.as_ref())?;
            self.remember(&path, undo.applied);
        }
        if let Err(failure) = self.restart_owed().await {
            tracing::error!("with the previous files too, {}", failure.message);
        }
        Ok(())
    }
}

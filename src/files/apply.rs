//! Makes a plan's changes so that a crash at any point is finished, or a failure undone.

use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::record::{Snapshot, Undo};
use super::{Change, Files, NewKubelet, Plan, activate, stand_in, static_pods};
use crate::base::failure::{Failure, Result};
use crate::format::args::Component;
use crate::host::systemd::{KUBELET, Systemd};
use crate::host::{backups, fs, paths};
use crate::net::pace::random_seed;
use crate::node::pods::manifest_path;
use crate::node::{certificates, kubelet_minor, membership};

/// The kubelet would start a stand-in after 10 s at the earliest, so a new one takes its place well before that.
const STAND_IN_LASTS: Duration = Duration::from_secs(3);
/// It takes this long from a container's exit until the kubelet is done with its pod.
const KUBELET_CLEANUP: Duration = Duration::from_millis(1200);

impl Files<'_> {
    /// Gives the units that it restarted.
    pub async fn apply(&mut self, plan: &Plan) -> Result<Vec<String>> {
        plan.check_conflicts()?;
        self.check_kubelet(plan).await?;
        if self.has_joined && static_pods::has_control_plane(&plan.restarts()) {
            activate::check_pods_would_return(self.root).await?;
        }
        let untouched = self.record.clone();
        // Units may be running on what an interrupted apply wrote.
        let was_interrupted = !untouched.owed_restarts.is_empty() || !untouched.pending.is_empty();
        self.note_intent(plan);
        if self.record == untouched && !was_interrupted {
            return Ok(Vec::new());
        }
        if !was_interrupted && !plan.changes.iter().any(Change::writes) {
            return self.commit().map(|()| Vec::new());
        }
        self.save()?;
        if let Err(failure) = self.write_all(plan).await {
            // The kubelet acts on a manifest as soon as it is written.
            self.roll_back(was_interrupted || static_pods::has_control_plane(&self.record.owed_restarts)).await?;
            return Err(failure.hint("fix that and run it again; the previous files are back in place"));
        }
        let units = self.record.owed_restarts.clone();
        match activate::restart(self, was_interrupted).await {
            Ok(restarted) => {
                self.commit()?;
                activate::restart_agent(self.root, &units).await.map(|()| restarted)
            }
            Err(failure) => match self.roll_back(true).await? {
                Some(exception) => {
                    Err(failure.hint(format!("correct the layer; the previous files are back, but {exception}")))
                }
                None => Err(failure),
            },
        }
    }

    /// Fails if the plan would start a kubelet that only an upgrade may start.
    pub async fn check_kubelet(&self, plan: &Plan) -> Result<()> {
        let is_checked = self.new_kubelet == NewKubelet::Refuse && plan.restarts().contains(KUBELET);
        if is_checked { kubelet_minor::check_restart(self.root).await } else { Ok(()) }
    }

    /// Ends an apply that a crash interrupted: backwards if some of its files were not written, else forwards.
    pub async fn recover(&mut self) -> Result<()> {
        if self.is_half_written { self.abandon().await } else { self.apply(&Plan::default()).await.map(drop) }
    }

    /// Undoes an apply that has not been seen through.
    pub async fn abandon(&mut self) -> Result<()> {
        if self.record.pending.is_empty() { Ok(()) } else { self.roll_back(true).await.map(drop) }
    }

    fn note_intent(&mut self, plan: &Plan) {
        self.record.owed_restarts.extend(plan.restarts());
        if let Some(inputs) = &plan.inputs {
            self.record.pending_inputs = Some(inputs.clone()).filter(|inputs| *inputs != self.record.inputs);
        }
        for change in &plan.changes {
            let applied = self.remember(&change.path, change.applied.clone());
            if !change.writes() && applied == change.applied {
                continue;
            }
            let target = change.after.as_ref().map(Snapshot::digest);
            let step = Undo { file: change.before.clone(), applied, latest: None, target: target.clone() };
            let undo = match self.record.pending.remove(&change.path) {
                Some(first) if !change.writes() => first,
                Some(first) => Undo { target, latest: Some(Box::new(step)), ..first },
                None => step,
            };
            self.record.pending.insert(change.path.clone(), undo);
        }
    }

    fn commit(&mut self) -> Result<()> {
        if let Some(inputs) = self.record.pending_inputs.take() {
            self.record.inputs = inputs;
        }
        self.record.pending.clear();
        self.record.owed_restarts.clear();
        self.is_half_written = false;
        self.save()
    }

    async fn write_all(&self, plan: &Plan) -> Result<()> {
        let writes = plan.changes.iter().filter(|change| change.writes());
        backups::keep_all(self.root, writes.clone().map(|change| change.path.as_path()))?;
        // A pod starts as soon as its manifest is there, and must find its other files.
        let (mut manifests, others): (Vec<_>, Vec<_>) =
            writes.partition(|change| change.path.starts_with(paths::MANIFESTS));
        others.into_iter().try_for_each(|change| self.write(change))?;
        self.stop_replaced_components(&manifests).await?;
        manifests.sort_by_key(|change| change.path != manifest_path(Component::Etcd));
        manifests.into_iter().try_for_each(|change| self.write(change))
    }

    fn write(&self, change: &Change) -> Result<()> {
        self.check_unchanged(change)?;
        tracing::info!("{} {}", if change.after.is_some() { "writing" } else { "removing" }, change.path.display());
        self.put(&change.path, change.after.as_ref())
    }

    fn check_unchanged(&self, Change { path, before, .. }: &Change) -> Result<()> {
        let current = self.snapshot(path)?;
        if current == *before || stand_in::is_for(current.as_ref(), before.as_ref()) {
            return Ok(());
        }
        Err(Failure::host(format!("{} changed while the agent was at work", path.display())))
    }

    /// The API server goes first, so that it still has etcd for the requests in hand.
    async fn stop_replaced_components(&self, manifests: &[&Change]) -> Result<()> {
        let Self { root, record, .. } = self;
        let owes = |component| record.owed_restarts.contains(&static_pods::name_of(component));
        let change_of = |component| manifests.iter().find(|change| change.path == manifest_path(component));
        let mut replaced = Vec::from(Component::CONTROL_PLANE);
        replaced.retain(|component| owes(*component) && change_of(*component).is_some());
        if replaced.is_empty() || Systemd::of(root).is_none() || !self.has_joined {
            return Ok(());
        }
        let stand_in = |component| change_of(component).map_or(Ok(()), |change| self.put_stand_in(change));
        let (changed, has_etcd) = (Vec::from_iter(record.pending.keys()), replaced.contains(&Component::Etcd));
        let check_voters = async || if has_etcd { membership::check_other_voters(root).await } else { Ok(()) };
        if replaced.contains(&Component::ApiServer) || (has_etcd && owes(Component::ApiServer)) {
            check_voters().await?;
            let mut stopped = pin!(static_pods::stop(root, &[Component::ApiServer], &changed));
            stand_in(Component::ApiServer)?;
            while timeout(STAND_IN_LASTS, &mut stopped).await.is_err() {
                stand_in(Component::ApiServer)?;
            }
        }
        check_voters().await?;
        replaced.retain(|component| *component != Component::ApiServer);
        replaced.iter().copied().try_for_each(stand_in)?;
        static_pods::stop(root, &replaced, &changed).await;
        sleep(KUBELET_CLEANUP).await;
        Ok(())
    }

    fn put_stand_in(&self, change: &Change) -> Result<()> {
        self.check_unchanged(change)?;
        let stand_in = change.before.as_ref().and_then(|old| stand_in::of(old, random_seed()));
        stand_in.map_or(Ok(()), |stand_in| self.put(&change.path, Some(&stand_in)))
    }

    fn put(&self, path: &Path, file: Option<&Snapshot>) -> Result<()> {
        let path = self.root.follow(path);
        path.parent().map_or(Ok(()), fs::sweep)?;
        file.map_or_else(|| fs::remove(&path), |file| fs::write(&path, &file.bytes.0, file.access))
    }

    /// Takes etcd out of a rollback that would harm it, for good and before anything else goes back. Says why.
    async fn keep_etcd(&mut self) -> Result<Option<&'static str>> {
        let (path, name) = (manifest_path(Component::Etcd), static_pods::name_of(Component::Etcd));
        if !self.record.owed_restarts.contains(&name) {
            return Ok(None);
        }
        let (current, undo) = (self.snapshot(&path).ok().flatten(), self.record.pending.get(&path));
        let old = undo.and_then(|undo| undo.file.as_ref()).filter(|old| Some(*old) != current.as_ref());
        let is_touched = old.is_some();
        let is_written = is_touched && !stand_in::is_for(current.as_ref(), old);
        let why = static_pods::why_etcd_stays(self.root, old.map(|file| &file.bytes.0[..])).await;
        if why.is_some() {
            self.record.owed_restarts.remove(&name);
            if let Some(undo) = self.record.pending.remove(&path).filter(|_| !is_written) {
                self.remember(&path, undo.applied);
            }
            self.save()?;
        }
        Ok(why.filter(|_| is_touched))
    }

    /// If a file cannot be put back, the record keeps the apply as unfinished and no unit is restarted. Gives what
    /// had to stay, and why.
    async fn roll_back(&mut self, restarts: bool) -> Result<Option<&'static str>> {
        let (mut result, mut exception) = (Ok(()), self.keep_etcd().await?);
        let mut pending = Vec::from_iter(self.record.pending.clone());
        pending.sort_by_key(|(path, _)| path.starts_with(paths::MANIFESTS));
        for (path, undo) in pending {
            let current = self.snapshot(&path).ok().flatten();
            let digest = current.as_ref().map(Snapshot::digest);
            let earlier = undo.latest.as_ref().map(|step| step.file.as_ref().map(Snapshot::digest));
            // What someone else has written meanwhile stays.
            let replaced = undo.latest.as_ref().map_or(&undo.file, |step| &step.file);
            let is_ours = digest == undo.target
                || Some(&digest) == earlier.as_ref()
                || stand_in::is_for(current.as_ref(), replaced.as_ref());
            if is_ours && current != undo.file {
                if undo.file.as_ref().is_some_and(|old| certificates::has_expired(&old.bytes.0)) {
                    exception = exception.or(Some("certificates that had expired stay renewed"));
                    continue;
                }
                tracing::warn!("restoring {}", path.display());
                // The layers have this content too, so a full disk need not keep the old file from coming back.
                let _ = backups::keep(self.root, &path);
                result = result.and(self.put(&path, undo.file.as_ref()));
            }
            self.remember(&path, undo.applied);
        }
        result?;
        if restarts && let Err(failure) = activate::restart(self, true).await {
            tracing::error!("with the previous files too, {}", failure.message);
        }
        self.record.pending_inputs = None;
        self.commit().map(|()| exception)
    }
}

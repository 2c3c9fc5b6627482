//! The record of the managed files, beside the files as they are.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::record::{Applied, Bytes, Record, Snapshot, Undo};
use super::{NewKubelet, stand_in};
use crate::base::failure::Result;
use crate::config::request::LastInputs;
use crate::config::scrub;
use crate::host::fs::{self, Access, Lock};
use crate::host::{Root, store};
use crate::node::kubelet;
use crate::node::labels::Registration;

/// The managed files of a node or an image.
pub struct Files<'a> {
    pub(super) root: &'a Root,
    pub(super) record: Record,
    /// A crash came between the first write of an apply and its last.
    pub(super) is_half_written: bool,
    /// What an upgrade is about to put in the place of kubeadm's files.
    pub(super) staged: BTreeMap<PathBuf, Bytes>,
    /// Whether the kubelet and the static pods are restarted for their files. Before a join they are kubeadm's to start.
    pub has_joined: bool,
    pub new_kubelet: NewKubelet,
    _lock: Option<Lock>,
}

impl<'a> Files<'a> {
    /// For planning: takes no lock and writes nothing.
    pub fn read(root: &'a Root) -> Result<Self> {
        let record = store::load(root, store::APPLIED)?.unwrap_or_default();
        let mut files = Self {
            root,
            record,
            is_half_written: false,
            staged: BTreeMap::new(),
            has_joined: kubelet::credentials(root).is_some(),
            new_kubelet: NewKubelet::Refuse,
            _lock: None,
        };
        // A write that a crash prevented must not be remembered as made.
        for (path, mut undo) in std::mem::take(&mut files.record.pending) {
            let current = files.snapshot(&path).ok().flatten();
            let digest = current.as_ref().map(Snapshot::digest);
            let latest = undo.latest.take();
            let step = latest.as_deref().unwrap_or(&undo);
            let is_stand_in = stand_in::is_for(current.as_ref(), step.file.as_ref());
            let is_unwritten =
                is_stand_in || (digest != undo.target && digest == step.file.as_ref().map(Snapshot::digest));
            if is_unwritten {
                files.is_half_written = true;
                files.remember(&path, step.applied.clone());
            }
            if !is_unwritten || is_stand_in || latest.is_some() {
                let target = if is_unwritten { digest } else { undo.target.clone() };
                files.record.pending.insert(path, Undo { target, ..undo });
            }
        }
        Ok(files)
    }

    pub async fn lock(root: &'a Root) -> Result<Self> {
        let lock = store::lock(root, "files").await?;
        Ok(Self { _lock: Some(lock), ..Self::read(root)? })
    }

    pub(super) fn snapshot(&self, path: &Path) -> Result<Option<Snapshot>> {
        let path = self.root.at(self.root.resolve(path).map_err(fs::failed("follow", path))?);
        let Some(bytes) = fs::read_input(&path)? else { return Ok(None) };
        let metadata = path.metadata().map_err(fs::failed("read", &path))?;
        Ok(Some(Snapshot { bytes: Bytes(bytes), access: Access::of(&metadata) }))
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.record.files.keys()
    }

    pub fn owed_restarts(&self) -> &BTreeSet<String> {
        &self.record.owed_restarts
    }

    /// An apply that a crash interrupted is still wanted, until it has been rolled back.
    pub fn last_inputs(&self) -> &LastInputs {
        self.record.pending_inputs.as_ref().unwrap_or(&self.record.inputs)
    }

    /// Ends a join. The CA stays in place and is no longer managed, so that the record does not keep its key.
    pub fn set_last_inputs(&mut self, inputs: LastInputs) -> Result<()> {
        let has_ca = self.record.files.extract_if(.., |path, _| scrub::is_cluster_ca(path)).count() > 0;
        if self.record.inputs == inputs && !has_ca {
            return Ok(());
        }
        self.record.inputs = inputs;
        self.save()
    }

    pub fn registration(&self) -> Option<&Registration> {
        self.record.registration.as_ref()
    }

    pub fn set_registration(&mut self, registration: Registration) -> Result<()> {
        let old = self.record.registration.replace(registration);
        if old == self.record.registration { Ok(()) } else { self.save() }
    }

    /// The files that the agent made, and that hold secrets.
    pub fn own_secrets(&self) -> Vec<PathBuf> {
        let holds_secrets = |path: &Path| {
            self.snapshot(path).ok().flatten().is_some_and(|file| super::sensitive::holds_secrets(path, &file.bytes.0))
        };
        let own = self
            .record
            .files
            .iter()
            .filter(|(path, applied)| applied.base.is_none() && (applied.spec.sensitive || holds_secrets(path)));
        own.map(|(path, _)| path.clone()).collect()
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
}

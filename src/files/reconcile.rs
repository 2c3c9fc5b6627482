//! From the layers to a plan. A join, `plan`, `apply` and `doctor` all come through here.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::in_use::{self, InUse};
use super::plan::{self, Change, Plan};
use super::record::{Applied, Snapshot, Spec};
use super::spec::{self, Machine, Specs};
use super::{Files, kubelet};
use crate::base::failure::Result;
use crate::config::inputs::Config;
use crate::format::args::Component;
use crate::format::layers::Findings;
use crate::host::fs::{self, Access};
use crate::host::paths;
use crate::kubeadm::{Rendered, Version};
use crate::node::pods::manifest_path;

const KUBEADM_BACKUPS: &str = "/etc/kubernetes/tmp";

/// How far the machine is, which decides whose the kubelet's files and the values on disk are.
#[derive(Clone, Copy)]
pub enum Stage<'a> {
    /// An image that is being built.
    Image,
    /// The kubelet's files are still kubeadm's to write.
    BeforeJoin,
    /// kubeadm has made the node for the agent, which may still need the layers' secrets and hooks.
    Joining(&'a Rendered),
    Joined(&'a Rendered),
    /// It joined without the agent, so the values on disk are an operator's and not an image's.
    Adopted(&'a Rendered),
}

impl Files<'_> {
    /// What the layers' entries want of this machine's files. Adds to `findings` what is wrong with them.
    pub fn specs(&self, config: &Config, findings: &mut Findings) -> Specs {
        let machine = Machine { root: self.root, applied: &self.record.files, outdated: &config.outdated };
        spec::specs(&config.agent, Some(machine), findings)
    }

    /// Plans for what the layers name, and for every file that they no longer do.
    pub fn plan(&self, config: &Config, stage: Stage) -> Result<Plan> {
        let mut findings = Findings::default();
        let specs = self.specs(config, &mut findings);
        findings.check()?;
        self.plan_for(specs, config, stage)
    }

    /// The same, for a caller that has just had the `specs`.
    pub fn plan_for(&self, mut specs: Specs, config: &Config, stage: Stage) -> Result<Plan> {
        match stage {
            Stage::Image => {}
            Stage::BeforeJoin => {
                specs.retain(|path, _| !paths::is_kubelet_setting(path));
                if !config.kubelet_env.is_empty() {
                    let action = config.inputs.request.as_ref().map(|request| request.action);
                    let overruled = config.render(Version::NEWEST_KNOWN, action, None).0.overruled;
                    self.take_out(&mut specs, &overruled, &config.agent, |_| true)?;
                }
            }
            Stage::Joining(rendered) | Stage::Joined(rendered) | Stage::Adopted(rendered) => {
                kubelet::add_specs(&mut specs, rendered, &config.agent);
                self.add_manifests(&mut specs, rendered, &config.agent);
                self.take_out(&mut specs, &rendered.overruled, &config.agent, kubelet::is_rewritten)?;
            }
        }
        let is_kubeadms = |path: &Path| matches!(stage, Stage::BeforeJoin) && paths::is_kubelet_setting(path);
        let mut dropped: BTreeSet<_> =
            self.paths().filter(|path| !specs.contains_key(*path) && !is_kubeadms(path)).collect();
        let has_joined = matches!(stage, Stage::Joined(_) | Stage::Adopted(_));
        let mut plan = Plan { inputs: Some(config.inputs.scrubbed(has_joined)), ..Plan::default() };
        self.plan_wanted(&mut plan, &specs, &mut dropped, matches!(stage, Stage::Adopted(_)));
        self.plan_dropped(&mut plan, &dropped);
        super::containerd::review(self.root, &mut plan);
        if has_joined {
            self.add_readers(&mut plan);
        }
        Ok(plan)
    }

    fn plan_wanted(&self, plan: &mut Plan, specs: &Specs, dropped: &mut BTreeSet<&PathBuf>, is_adopted: bool) {
        let mut aliases: BTreeMap<_, _> =
            dropped.iter().filter_map(|path| Some((self.root.resolve(path).ok()?, *path))).collect();
        let (mut changes, mut held_units) = (Vec::new(), BTreeSet::new());
        for (path, spec) in specs {
            // An entry may have moved to another name of the same file.
            let alias = self.root.resolve(path).ok().and_then(|target| aliases.remove(&target));
            if let Some(alias) = alias {
                dropped.remove(alias);
            }
            let recorded_as = alias.filter(|_| !self.record.files.contains_key(path)).unwrap_or(path);
            match self.change(path, Some(spec), recorded_as, is_adopted) {
                Ok(change) => changes.extend(change.map(|change| (change, alias))),
                Err(fault) => {
                    held_units.extend(&spec.restart);
                    plan.faults.push(fault);
                }
            }
        }
        for (change, alias) in changes {
            // A unit is restarted on all of its new files or on none.
            if let Some(unit) = change.spec.restart.iter().find(|unit| change.writes() && held_units.contains(unit)) {
                plan.notes
                    .push(format!("held back: {}, since another file of {unit} is broken", change.path.display()));
                continue;
            }
            plan.changes.extend(alias.map(|alias| Change::letting_go(alias, &self.record.files[alias])));
            plan.changes.push(change);
        }
    }

    fn plan_dropped(&self, plan: &mut Plan, dropped: &BTreeSet<&PathBuf>) {
        let mut let_go = Vec::new();
        let mut undone = Vec::new();
        for &path in dropped {
            match self.change(path, None, path, false) {
                Ok(Some(change)) => undone.push(change),
                Ok(None) => let_go.push((path.clone(), "it is now a link to another file".to_owned())),
                Err(fault) => let_go.push((path.clone(), fault.message)),
            }
        }
        // A file that stays may name further ones.
        while undone.iter().any(Change::writes) {
            let in_use = self.in_use(plan.changes.iter().chain(&undone));
            let is_needed = |change: &mut Change| {
                let target = self.root.resolve(&change.path).unwrap_or_default();
                let is_removal = change.after.is_none();
                if paths::is_kubelet_setting(&change.path)
                    || paths::KUBELET_DEFAULTS.iter().any(|file| *change.path == **file)
                {
                    // Taking back the kubelet's own settings is what dropping them means.
                    is_removal
                        && change.writes()
                        && paths::is_kubelet_setting(&change.path)
                        && self.root.at(paths::KUBELET_CONF).exists()
                } else {
                    change.writes() && (in_use.needs(&target, is_removal) || in_use.needs(&change.path, is_removal))
                }
            };
            let before = let_go.len();
            let_go.extend(undone.extract_if(.., is_needed).map(|change| (change.path, "the node uses it".to_owned())));
            if let_go.len() == before {
                break;
            }
        }
        plan.changes.extend(undone);
        for (path, why) in let_go {
            plan.notes.push(format!("left in place and no longer managed: {} ({why})", path.display()));
            plan.changes.push(Change::letting_go(&path, &self.record.files[&path]));
        }
    }

    /// What the node will name once these changes are made.
    fn in_use<'c>(&self, changes: impl Iterator<Item = &'c Change>) -> InUse {
        let planned: BTreeMap<_, _> =
            changes.filter(|change| change.writes()).map(|change| (&change.path, &change.after)).collect();
        let listed = [paths::MANIFESTS, paths::KUBERNETES].into_iter().flat_map(|directory| {
            let entries = fs::list(&self.root.follow(directory)).unwrap_or_default();
            entries.into_iter().filter_map(move |entry| Some(Path::new(directory).join(entry.file_name()?)))
        });
        let is_read = |path: &PathBuf| path.starts_with(paths::MANIFESTS) || in_use::is_kubeconfig(path);
        let kubelets = [paths::KUBELET_CONFIG, paths::KUBELET_FLAGS].into_iter().chain(paths::KUBELET_DEFAULTS);
        let readers = listed.chain(planned.keys().map(|path| (*path).clone())).filter(is_read);
        let mut in_use = InUse::default();
        for path in readers.chain(kubelets.map(PathBuf::from)) {
            let file = planned.get(&path).map_or_else(|| self.snapshot(&path).ok().flatten(), |after| (*after).clone());
            let bytes = file.map(|file| file.bytes.0).unwrap_or_default();
            in_use.add_named_in(&String::from_utf8_lossy(&bytes), |named| self.root.resolve(named).ok());
        }
        in_use
    }

    /// Whether the path now leads, through a link, to another file than the one that the agent wrote.
    pub(super) fn is_redirected(&self, path: &Path, last: &Applied) -> bool {
        match (self.root.resolve(path), &last.target) {
            (Ok(now), Some(then)) => now != *then && now != path,
            (Ok(_), None) => last.base.is_none() && self.root.at(path).is_symlink(),
            (Err(_), _) => false,
        }
    }

    /// Gives nothing for a file that is neither wanted nor the agent's.
    pub(super) fn change(
        &self,
        path: &Path,
        wanted: Option<&Spec>,
        recorded_as: &Path,
        is_adopted: bool,
    ) -> Result<Option<Change>> {
        let last = self.record.files.get(recorded_as);
        let is_redirected = last.is_some_and(|last| self.is_redirected(recorded_as, last));
        let last = last.filter(|_| !is_redirected);
        let before = self.snapshot(path)?;
        let mut change = match self.regenerated(path, last, before.as_ref())? {
            Some(base) if wanted.is_some() => {
                plan::change(path, wanted, None, Some(base), false)?.map(|change| Change { before, ..change })
            }
            _ => plan::change(path, wanted, last, before, is_adopted || is_redirected)?,
        };
        if let Some(applied) = change.as_mut().and_then(|change| change.applied.as_mut()) {
            (applied.target, applied.upgrade) = (self.root.resolve(path).ok(), self.latest_upgrade(path));
        }
        Ok(change)
    }

    /// The latest backup that `kubeadm upgrade` has made on its way to writing this file anew.
    pub(super) fn latest_upgrade(&self, path: &Path) -> Option<String> {
        let is_manifest = Component::CONTROL_PLANE.into_iter().any(|component| manifest_path(component) == path);
        let kind = is_manifest
            .then_some("kubeadm-backup-manifests")
            .or((path == paths::KUBELET_CONFIG).then_some("kubeadm-kubelet-config"))?;
        let backups = fs::list(&self.root.at(KUBEADM_BACKUPS)).ok()?.into_iter();
        let dated = backups.filter_map(|backup| {
            Some((backup.metadata().ok()?.modified().ok()?, backup.file_name()?.to_str()?.to_owned()))
        });
        dated.filter(|(_, name)| name.starts_with(kind)).max().map(|(_, name)| name)
    }

    pub(super) fn was_upgraded(&self, path: &Path, last: &Applied) -> bool {
        self.latest_upgrade(path).is_some_and(|latest| Some(latest) != last.upgrade)
    }

    /// What kubeadm has written, or is about to, since the last apply. Its values are no operator's edits.
    fn regenerated(&self, path: &Path, last: Option<&Applied>, now: Option<&Snapshot>) -> Result<Option<Snapshot>> {
        match (self.staged.get(path), last) {
            (Some(bytes), _) => {
                Ok(Some(Snapshot { bytes: bytes.clone(), access: now.map_or(Access::PRIVATE, |file| file.access) }))
            }
            (None, Some(last)) if self.was_upgraded(path, last) => {
                Ok(plan::change(path, None, Some(last), now.cloned(), false)?.and_then(|undone| undone.after))
            }
            (None, _) => Ok(None),
        }
    }

    /// The file as it would be without the layers.
    pub(super) fn unmanaged_text(&self, path: &Path) -> Result<String> {
        let (last, now) = (self.record.files.get(path), self.snapshot(path)?);
        let file = self.regenerated(path, last, now.as_ref())?.or(last.map_or(now, |last| last.base.clone()));
        fs::text(&path.to_string_lossy(), &file.map(|file| file.bytes.0).unwrap_or_default())
    }
}

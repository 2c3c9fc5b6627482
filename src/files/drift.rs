//! Finds managed keys that someone has changed, and puts back those under `Overwrite`.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::{Files, NewKubelet, Plan, plan, static_pods};
use crate::base::failure::Result;
use crate::config::agent::Resolve;

/// A file that needs more repairs than this within `MEMORY` has another writer, and is left to it.
const MOST_REPAIRS: usize = 3;
pub const MEMORY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Drift {
    repairs: HashMap<PathBuf, Vec<Instant>>,
}

#[derive(Default)]
pub struct Report {
    /// A line for each file, with its keys and never their values.
    pub drifted: Vec<String>,
    pub repaired: Vec<String>,
}

impl Drift {
    /// Compares with what was last applied, not with the layers: only `apply` takes up a change to those.
    ///
    /// A kubelet that starts registers its Node again, so nothing is restarted on a node that was deleted.
    pub async fn check(&mut self, files: &mut Files<'_>, is_node_deleted: impl AsyncFn() -> bool) -> Result<Report> {
        let mut report = Report::default();
        files.new_kubelet = NewKubelet::LeaveUnstarted;
        if let Err(failure) = files.recover().await {
            report.drifted.push(failure.message);
            return Ok(report);
        }
        let mut repair = Plan::default();
        for (path, applied) in &files.record.files {
            let spec = &applied.spec;
            if files.is_redirected(path, applied) {
                report.drifted.push(format!("{}: (now a link to another file)", path.display()));
                continue;
            }
            let change = match files.change(path, Some(spec), path, false) {
                Ok(Some(change)) => change,
                Ok(None) => continue,
                Err(failure) => {
                    report.drifted.push(failure.message);
                    continue;
                }
            };
            let was_upgraded = files.was_upgraded(path, applied);
            if change.conflicts.is_empty() && !change.writes() {
                // It is on record from now on that the upgrade has cost nothing.
                repair.changes.extend(was_upgraded.then_some(change));
                continue;
            }
            let keys = if was_upgraded {
                let lost = plan::change(path, Some(spec), Some(applied), change.before.clone(), false)?;
                format!(
                    "{} (lost in `kubeadm upgrade`)",
                    lost.map(|lost| lost.conflicts.join(", ")).unwrap_or_default()
                )
            } else if change.conflicts.is_empty() {
                "(mode or owner)".to_owned()
            } else {
                change.conflicts.join(", ")
            };
            let line = format!("{}: {keys}", path.display());
            let repairs = self.repairs.entry(path.clone()).or_default();
            repairs.retain(|time| time.elapsed() < MEMORY);
            let mut alone = Plan { changes: vec![change], ..Plan::default() };
            files.add_readers(&mut alone);
            let restarts = alone.restarts();
            // Only `apply` restarts the control plane, since it takes its turn with the others.
            if !(was_upgraded || spec.resolve == Resolve::Overwrite) || static_pods::has_control_plane(&restarts) {
                report.drifted.push(line);
            } else if !restarts.is_empty() && is_node_deleted().await {
                report.drifted.push(format!("{line} (left alone, since the Node has been deleted)"));
            } else if repairs.len() >= MOST_REPAIRS {
                report.drifted.push(format!("{line} (another writer keeps changing it, so it is left alone)"));
            } else {
                repairs.push(Instant::now());
                report.repaired.push(line);
                repair.changes.extend(alone.changes);
            }
        }
        if let Err(failure) = files.apply(&repair).await {
            report.drifted.extend(report.repaired.drain(..).chain([failure.message]));
        }
        Ok(report)
    }
}

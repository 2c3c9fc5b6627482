//! `plan` and `apply`.

use super::offline::{self, Layers};
use super::{SUCCESS, log_to_stderr, print};
use crate::config::Severity;
use crate::config::agent::{Action, Resolve};
use crate::failure::{Exit, Result};
use crate::files::{self, Files, Plan};
use crate::host::Root;
use crate::inputs::{self, Config};
use crate::kubeadm::{Cluster, PATCHES_DIR, Rendered, Role, Version};
use crate::net::kube;
use crate::node::{patches, verify};
use crate::redact::redact;
use crate::service;
use crate::store::{Joined, Request};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    layers: Layers,
}

/// The layers as they are now, on top of the request that the node joined with.
struct Wanted {
    request: Request,
    config: Config,
    joined: Option<(Joined, Role)>,
    version: Version,
}

struct Planned {
    plan: Plan,
    /// Settings that differ from those the node joined with, and that cannot change in place.
    out_of_reach: Vec<String>,
}

impl Wanted {
    async fn read(root: &Root, args: &Args) -> Result<Self> {
        let state = service::own_state(root)?;
        let mut request =
            state.as_ref().map_or_else(|| inputs::new_request(root, Action::Join), |state| state.request.clone());
        inputs::refresh(&mut request);
        args.layers.add_to(&mut request);
        offline::fetch_all(root, &mut request).await?;
        let node = state.map(|state| state.node).unwrap_or_default();
        let by = node.joined.or(node.footprint.is_none().then_some(Joined::Adopted));
        let joined = by.filter(|_| root.at(crate::host::paths::KUBELET_CONF).exists()).map(|by| (by, node.role));
        let version =
            if joined.is_some() { offline::installed_version(root, &request).await } else { Version::NEWEST_KNOWN };
        Ok(Self { config: Config::read(root, &request), request, joined, version })
    }

    fn render(&self, cluster: Option<&Cluster>) -> (Rendered, crate::config::Findings) {
        self.config.render(self.version, Some(self.request.action), cluster)
    }

    /// Gives nothing if the layers have a fault, which it has then printed.
    fn plan(&self, root: &Root, files: &Files<'_>) -> Result<Option<Planned>> {
        self.config.faults.first().map_or(Ok(()), |fault| Err(fault.clone()))?;
        let mut findings = self.config.findings.clone();
        let mut specs = files::specs(&self.config.agent, Some(root), &mut findings);
        let mut out_of_reach = Vec::new();
        if self.joined.is_some() && self.config.layers.is_whole {
            let (rendered, more) = self.render(Some(&Cluster { kubelet: files.kubelet_base()?, ..Cluster::default() }));
            more.iter()
                .filter(|finding| finding.severity > Severity::Warning)
                .for_each(|finding| findings.add(finding.severity, &finding.origin, &finding.message));
            files::kubelet::add_specs(&mut specs, &rendered, &self.config.agent);
            out_of_reach = files.out_of_reach(&rendered);
        }
        if !offline::report(&findings, Severity::Error) {
            return Ok(None);
        }
        let mut plan = files.plan(&specs, matches!(self.joined, Some((Joined::Adopted, _))))?;
        // Until the node has joined, the kubelet's files are kubeadm's and the run's.
        plan.changes
            .retain(|change| self.joined.is_some() || !root.is_real() || !files::kubelet::is_managed(&change.path));
        Ok(Some(Planned { plan, out_of_reach }))
    }

    /// Keeps the patches for `kubeadm upgrade` in step with the layers, or it would undo what `apply` has done.
    async fn refresh_patches(&self, root: &Root, files: &Files<'_>) -> Result<()> {
        let Some((Joined::ByAgent, role)) = self.joined.filter(|_| self.request.action == Action::Join) else {
            return Ok(());
        };
        let mut cluster = Cluster { kubelet: files.kubelet_base()?, ..Cluster::default() };
        if role == Role::ControlPlane {
            let read =
                async |client: &_, _: &_| kube::config_document(client, "kubeadm-config", "ClusterConfiguration").await;
            cluster.configuration = verify::as_kubelet(root, &self.config.proxies, read).await?;
        }
        patches::write(root, &self.render(Some(&cluster)).0.patches)
    }
}

impl Planned {
    fn notes(&self) -> String {
        let kept = self.plan.conflicts(Resolve::Preserve).into_iter().map(|keys| format!("preserved: {keys}\n"));
        let overwritten =
            self.plan.conflicts(Resolve::Overwrite).into_iter().map(|keys| format!("overwritten: {keys}\n"));
        kept.chain(overwritten)
            .chain(self.out_of_reach.iter().map(|setting| format!("cannot take effect in place: {setting}\n")))
            .collect()
    }
}

/// Files are shown line by line, with nothing in them that a terminal would obey.
fn show(text: &str) -> Result<()> {
    let is_safe = |c: char| !c.is_control() || c == '\n' || c == '\t';
    let text = redact(&text.replace("\r\n", "\n"));
    let text: String = text
        .chars()
        .flat_map(|c| is_safe(c).then_some(c).into_iter().chain(c.escape_default().filter(move |_| !is_safe(c))))
        .collect();
    print(if text.is_empty() { "no changes\n" } else { &text })
}

pub async fn plan(root: &Root, args: Args) -> Result<u8> {
    let files = Files::read(root)?;
    let Some(planned) = Wanted::read(root, &args).await?.plan(root, &files)? else {
        return Ok(Exit::BadInput as u8);
    };
    let diffs = planned.plan.changes.iter().filter(|change| change.writes()).map(|change| change.diff());
    let restarts =
        (&planned.plan.restarts() | files.owed_restarts()).into_iter().map(|unit| format!("restart: {unit}\n"));
    show(&(diffs.chain(restarts).collect::<String>() + &planned.notes()))?;
    planned.plan.check().map(|()| SUCCESS)
}

pub async fn apply(root: &Root, args: Args) -> Result<u8> {
    log_to_stderr(tracing::Level::WARN);
    let wanted = Wanted::read(root, &args).await?;
    let mut files = Files::lock(root).await?;
    let Some(planned) = wanted.plan(root, &files)? else { return Ok(Exit::BadInput as u8) };
    let restarted = files.apply(&planned.plan).await?;
    if let Err(failure) = wanted.refresh_patches(root, &files).await {
        super::say(&format!("warning: {PATCHES_DIR} was not brought up to date: {}", failure.message));
    }
    let written = planned
        .plan
        .changes
        .iter()
        .filter(|change| change.writes())
        .map(|change| format!("changed: {}\n", change.path.display()));
    show(
        &(written.chain(restarted.iter().map(|unit| format!("restarted: {unit}\n"))).collect::<String>()
            + &planned.notes()),
    )
    .map(|()| SUCCESS)
}

//! `plan` and `apply`.

use std::collections::BTreeSet;

use serde_json::json;

use super::join::{Place, submit_and_follow};
use super::offline::{self, Layers};
use super::{SUCCESS, log_to_stderr, print, say};
use crate::base::failure::{Exit, Result, presentable};
use crate::base::redact::redact;
use crate::config::agent::Resolve;
use crate::config::request::Operation;
use crate::engine::apply::{Planned, Wanted};
use crate::engine::inbox::submit_operation;
use crate::files::{Change, Files, static_pods};
use crate::format::layers::Severity;
use crate::host::Root;
use crate::host::systemd::Systemd;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    layers: Layers,
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,
}

#[derive(clap::Args)]
pub struct PlanArgs {
    #[command(flatten)]
    args: Args,
    /// Exit with 6 if changes are pending
    #[arg(long)]
    exit_code: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Output {
    Text,
    Json,
}

/// Gives nothing if the layers have a fault, which it has then printed.
async fn planned(root: &Root, files: &Files<'_>, args: &Args) -> Result<Option<(Wanted, Planned)>> {
    let wanted = Wanted::read(root, files, async |request| args.layers.read(root, request).await).await?;
    wanted.passed_over.iter().for_each(|line| say(&presentable(line)));
    let (findings, planned) = wanted.plan(root, files).await?;
    offline::report(&findings, Severity::Error);
    Ok(planned.map(|planned| (wanted, planned)))
}

fn notes(planned: &Planned) -> String {
    let kept = planned.plan.conflicts(Resolve::Preserve).into_iter().map(|keys| format!("preserved: {keys}\n"));
    let overwritten =
        planned.plan.conflicts(Resolve::Overwrite).into_iter().map(|keys| format!("overwritten: {keys}\n"));
    let labels = planned.node.labels.iter().map(|(key, value)| match value {
        Some(value) => format!("label: {key}={value}\n"),
        None => format!("label: {key}-\n"),
    });
    let taints = match &planned.for_an_administrator {
        Some(command) => Some(format!("this node may not change its taints; run: {command}\n")),
        None => planned.node.has_taints().then(|| format!("taint: {}\n", planned.node.taint_words())),
    };
    kept.chain(overwritten)
        .chain(labels)
        .chain(taints)
        .chain(planned.plan.notes.iter().map(|note| format!("{note}\n")))
        .chain(planned.out_of_reach.iter().map(|setting| format!("cannot take effect in place: {setting}\n")))
        .collect()
}

/// Files are shown line by line, with nothing in them that a terminal would obey.
fn show(text: &str) -> Result<()> {
    let mut safe = String::new();
    for character in redact(&text.replace("\r\n", "\n")).chars() {
        if character.is_control() && !"\n\t".contains(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    print(if safe.is_empty() { "no changes\n" } else { &safe })
}

fn writes(planned: &Planned) -> impl Iterator<Item = &Change> {
    planned.plan.changes.iter().filter(|change| change.writes())
}

fn has_changes(planned: &Planned, restarts: &BTreeSet<String>) -> bool {
    writes(planned).next().is_some() || !restarts.is_empty() || planned.node != Default::default()
}

fn show_json(planned: &Planned, restarts: &BTreeSet<String>) -> Result<()> {
    let file = |change: &Change| json!({"path": change.path, "diff": redact(&change.diff())});
    let conflicts =
        [Resolve::None, Resolve::Preserve, Resolve::Overwrite].map(|resolve| planned.plan.conflicts(resolve));
    let document = json!({
        "changed": has_changes(planned, restarts),
        "files": Vec::from_iter(writes(planned).map(file)),
        "restarts": restarts,
        "node": planned.node,
        "commands": Vec::from_iter(&planned.for_an_administrator),
        "conflicts": conflicts.concat(),
        "notes": Vec::from_iter(planned.plan.notes.iter().map(|note| redact(note))),
        "outOfReach": planned.out_of_reach,
    });
    print(&format!("{document:#}\n"))
}

pub async fn plan(root: &Root, PlanArgs { args, exit_code }: PlanArgs) -> Result<u8> {
    let files = Files::read(root)?;
    let Some((_, planned)) = planned(root, &files, &args).await? else { return Ok(Exit::BadInput as u8) };
    let restarts = &planned.plan.restarts() | files.owed_restarts();
    if args.output == Output::Json {
        show_json(&planned, &restarts)?;
    } else {
        let lines = restarts.iter().map(|unit| format!("restart: {unit}\n"));
        let text = writes(&planned).map(Change::diff).chain(lines).collect::<String>() + &notes(&planned);
        if text.is_empty() {
            // "no changes" would be untrue.
            planned.plan.check_conflicts().and(planned.plan.check_faults())?;
        }
        show(&text)?;
    }
    planned.plan.check_conflicts().and(planned.plan.check_faults())?;
    files.check_kubelet(&planned.plan).await?;
    Ok(if exit_code && has_changes(&planned, &restarts) { Exit::ChangesPending as u8 } else { SUCCESS })
}

pub async fn apply(root: &Root, args: Args) -> Result<u8> {
    let mut files = Files::lock(root).await?;
    let Some((wanted, planned)) = planned(root, &files, &args).await? else { return Ok(Exit::BadInput as u8) };
    let restarts = &planned.plan.restarts() | files.owed_restarts();
    let restarted = if wanted.has_joined() && static_pods::has_control_plane(&restarts) && Systemd::of(root).is_some() {
        planned.plan.check_conflicts()?;
        drop(files);
        let operation = Operation::Apply { layers: wanted.named };
        match submit_and_follow(root, Place::default(), async || submit_operation(root, operation.clone()).await)
            .await?
        {
            SUCCESS => restarts,
            code => return Ok(code),
        }
    } else {
        log_to_stderr(tracing::Level::WARN);
        wanted.apply(root, &mut files, &planned).await?.into_iter().collect()
    };
    if args.output == Output::Json {
        show_json(&planned, &restarted)?;
    } else {
        let verb = |change: &Change| if change.removes() { "removed" } else { "changed" };
        let written = writes(&planned).map(|change| format!("{}: {}\n", verb(change), change.path.display()));
        let restarted = restarted.iter().map(|unit| format!("restarted: {unit}\n"));
        show(&(written.chain(restarted).collect::<String>() + &notes(&planned)))?;
    }
    planned.plan.check_faults().map(|()| SUCCESS)
}

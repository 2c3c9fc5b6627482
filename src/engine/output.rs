//! Runs kubeadm and the hooks, and keeps what they print.

use std::collections::VecDeque;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use super::context::Context;
use super::progress::Phase;
use crate::base::failure::{Failure, Reason, Result, presentable};
use crate::base::redact;
use crate::config::request::Request;
use crate::host::process::{Command, Stream};
use crate::host::{Root, fs, store};
use crate::kubeadm::output;
use crate::status::publisher::now;

const ERROR_LINES: usize = 30;
const LONGEST_LOG: u64 = 2 << 20;

/// Runs a program as the caller would have. Its output is redacted before anyone, `on_line` included, sees it.
pub async fn run_logged(
    root: &Root,
    request: &Request,
    title: &str,
    command: Command,
    mut on_line: impl FnMut(Stream, &str),
) -> std::io::Result<ExitStatus> {
    let path = root.state(store::LOG);
    let mut streams = [redact::Lines::default(), redact::Lines::default()];
    let log = |line: &str| {
        tracing::debug!("{}", presentable(line));
        if path.metadata().is_ok_and(|log| log.len() > LONGEST_LOG) {
            let _ = fs::rename(&path, &path.with_extension("old"));
        }
        // A full disk must not stop a join that needs no more of it.
        let _ = fs::append(&path, &format!("{line}\n"), true);
    };
    log(&format!("--- {} {title}", now()));
    let run = command.within(&request.environment, &request.directory).run(|stream, line| {
        if let Some(line) = streams[stream as usize].redact(line) {
            log(&line);
            on_line(stream, &line);
        }
    });
    run.await
}

pub enum Exited {
    Well,
    Killed(Failure),
    Failed(Failure),
}

/// `on_phase` gets each line that names a phase, with that phase. kubeadm's warnings go to the status.
pub async fn run_kubeadm(
    cx: &Context<'_>,
    program: &Path,
    arguments: Vec<String>,
    mut on_phase: impl FnMut(Phase, &str),
) -> Result<Exited> {
    let (command, request) = (Command::new(program, arguments), cx.state().request.clone());
    let (title, mut errors) = (command.to_string(), VecDeque::new());
    let run = run_logged(cx.root, &request, &title, command, |stream, line| {
        if let Some(tag) = output::phase(line).filter(|_| stream == Stream::Out) {
            on_phase(Phase::of_kubeadm(tag), line);
        } else if let Some(warning) = output::warning(line) {
            cx.progress.warn(&warning);
        } else if stream == Stream::Error && output::is_error_text(line) {
            errors.drain(..errors.len().saturating_sub(ERROR_LINES));
            errors.push_back(line.to_owned());
        }
    });
    let failed = |message| Failure::new(Reason::KubeadmFailed, message);
    let status = run.await.map_err(|error| failed(format!("cannot run {}: {error}", program.display())))?;
    Ok(match status.signal() {
        None if status.success() => Exited::Well,
        None => Exited::Failed(output::classify(errors.make_contiguous())),
        Some(signal) => Exited::Killed(failed(format!("kubeadm was killed by signal {signal}"))),
    })
}

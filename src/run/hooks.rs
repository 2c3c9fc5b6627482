//! The user's `before` and `after` commands.

use std::time::Duration;

use super::Run;
use crate::config::agent::Hook;
use crate::duration::GoDuration;
use crate::failure::{Failure, Reason, Result};
use crate::host::fs;
use crate::host::process::Command;
use crate::job::Job;

const USUAL_TIMEOUT: GoDuration = GoDuration(Duration::from_secs(300));

impl Run<'_> {
    pub(super) async fn run_hooks(&self, job: &Job, stage: &str, hooks: &[Hook]) -> Result<()> {
        for hook in hooks {
            let record = [&[stage.to_owned()], &hook.command[..]].concat();
            if self.node().finished_hooks.contains(&record) {
                continue;
            }
            self.enter(&format!("{stage}-hooks"));
            let (program, limit) = (&hook.command[0], hook.timeout.unwrap_or(USUAL_TIMEOUT));
            let mut last_line = String::new();
            let run = self.run_logged(job, Command::new(program, &hook.command[1..]), |_, line| {
                if !line.trim().is_empty() {
                    last_line = format!(": {line}");
                }
            });
            let fault = match tokio::time::timeout(if limit.0.is_zero() { Duration::MAX } else { limit.0 }, run).await {
                Ok(Ok(status)) if status.success() => None,
                Ok(Ok(status)) => Some(format!("ended with {status}")),
                Ok(Err(error)) => Some(format!("cannot be run: {error}")),
                Err(_) => Some(format!("did not end within {limit}")),
            };
            if let Some(fault) = fault {
                return Err(Failure::new(Reason::HookFailed, format!("the {stage} hook {program} {fault}{last_line}")));
            }
            // It will not run again, so a power cut must not undo it, nor a copy bring back what it removed.
            fs::sync_everything(self.root).await;
            self.copies.borrow_mut().forget_missing(self.root)?;
            self.save(|state| state.node.finished_hooks.push(record))?;
        }
        Ok(())
    }
}

//! One run: rounds of an operation, tried again until one succeeds or the deadline has passed.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::bootstrap;
use super::context::{Context, Next};
use super::operations::{self, apply, leave, rejoin, renew, upgrade};
use super::progress::Source;
use crate::base::duration::GoDuration;
use crate::base::failure::{Exit, Failure, Reason, Result, Retried};
use crate::config::request::Operation;
use crate::net::pace;
use crate::status::bundle;

const FEW_TRIES: u32 = 4;

/// Ends with the final status published. Dropping it stops kubeadm and leaves a run that can be resumed.
pub async fn drive(cx: &Context<'_>) {
    let outcome = tokio::select! {
        biased;
        result = rounds(cx) => result.map_err(|failure| (failure.reason.exit(), failure)),
        failure = keep_time(cx) => Err((Exit::Deadline, failure)),
    };
    if let Err((exit, failure)) = outcome {
        give_up(cx, failure, exit).await;
    }
}

async fn round(cx: &Context<'_>) -> Result<Next> {
    let operation = cx.state().request.operation.clone();
    match operation {
        Operation::Bootstrap => bootstrap::round(cx).await,
        Operation::Rejoin { asked } => rejoin::round(cx, &asked).await,
        Operation::Upgrade(asked) => upgrade::round(cx, &asked).await,
        Operation::Apply { layers } => apply::round(cx, layers).await,
        Operation::Renew => renew::round(cx).await,
        Operation::Leave { force } => leave::round(cx, force).await,
        Operation::Unknown => Err(Failure::config("a newer kubeadm-agent started this operation")
            .hint("install that release again, and run its command again")),
    }
}

/// Leaves the node so that it blocks nobody, survives a reboot, and can be retried.
async fn stand_down(cx: &Context<'_>) -> Result<()> {
    let operation = cx.state().request.operation.clone();
    match operation {
        Operation::Bootstrap => bootstrap::stand_down(cx).await,
        Operation::Rejoin { .. } => rejoin::stand_down(cx),
        Operation::Upgrade(_) => upgrade::stand_down(cx).await,
        Operation::Apply { .. } | Operation::Renew | Operation::Leave { .. } => operations::stand_down(cx).await,
        Operation::Unknown => Ok(()),
    }
}

async fn rounds(cx: &Context<'_>) -> Result<()> {
    let mut backoff = pace::exponential(Duration::from_millis(250), 2.0, Duration::from_secs(10), pace::random_seed());
    loop {
        let pause = match round(cx).await {
            Ok(Next::Done) => return Ok(()),
            Ok(Next::Again) => Duration::from_millis(100),
            Ok(Next::Later) => backoff.next().unwrap_or_default(),
            Err(failure) => {
                let strikes = count(cx, &failure);
                if !tries_again(failure.reason, strikes) {
                    return Err(failure);
                }
                if failure.reason.may_be_symptom() || cx.progress.root_cause().as_ref() == Some(&failure) {
                    cx.progress.set_cause(Source::Step, Some(failure));
                } else {
                    cx.progress.set_only_cause(Source::Step, failure);
                }
                backoff.next().unwrap_or_default().max(Duration::from_secs(2) * strikes)
            }
        };
        sleep(pause).await;
    }
}

/// Gives the strikes against this failure's reason, itself included.
fn count(cx: &Context, failure: &Failure) -> u32 {
    cx.progress.publisher.count(failure);
    let mut strikes = 0;
    if failure.reason.retried() == Retried::AFewTimes && !failure.is_full_disk() {
        cx.save_if_possible(|state| {
            strikes = *state.strikes.entry(failure.reason).and_modify(|count| *count += 1).or_insert(1);
        });
    }
    strikes
}

fn tries_again(reason: Reason, strikes: u32) -> bool {
    match reason.retried() {
        Retried::UntilDeadline => true,
        Retried::AFewTimes => strikes < FEW_TRIES,
        Retried::Never => false,
    }
}

/// Ends at the deadline, with what the run has failed on.
async fn keep_time(cx: &Context<'_>) -> Failure {
    let mut saved = Instant::now();
    while !cx.deadline.has_passed() {
        sleep(Duration::from_millis(250)).await;
        if saved.elapsed() > cx.deadline.saving_interval() && cx.deadline.limit().is_some() {
            saved = Instant::now();
            // The run reports a full disk where it needs one.
            let _ = cx.save(|_| ());
        }
    }
    let cause = cx.progress.last_cause().unwrap_or_else(|| cx.progress.phase().overrun());
    let limit = GoDuration(cx.deadline.limit().unwrap_or_default());
    Failure { message: format!("{} (gave up after {limit})", cause.message), ..cause }
}

pub async fn give_up(cx: &Context<'_>, mut failure: Failure, exit: Exit) {
    cx.save_if_possible(|state| state.cleanups += 1);
    // A service that keeps being killed while it cleans up must still come to an end.
    let cleans_up = cx.state().cleanups <= FEW_TRIES;
    let stood_down = if cleans_up { stand_down(cx).await } else { Err(Failure::host("the cleanup was interrupted")) };
    if let Err(trouble) = stood_down {
        tracing::error!("{trouble}");
        failure.message = format!("{}; also, {}", failure.message, trouble.message);
    }
    let mut status = cx.progress.publisher.snapshot();
    status.fail(&failure, exit);
    if cleans_up && failure.reason != Reason::Replaced {
        let request = cx.state().request.clone();
        status.log = bundle::log_at_fault(cx.root, &failure).await;
        let written = bundle::write(cx.root, &status, &request, &cx.root.state(bundle::AUTOMATIC)).await;
        written.unwrap_or_else(|trouble| tracing::error!("{trouble}"));
    }
    cx.save_if_possible(|state| state.finish(status.clone()));
    cx.progress.publisher.update(|shown| *shown = status);
}

//! How long to wait before the next probe or attempt.

use std::iter::Chain;
use std::time::Duration;

use backon::{BackoffBuilder, ConstantBackoff, ConstantBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::net::http;

// backon's jitter adds up to the delay again, so each mean is one and a half times the figure here.
const QUICK: Duration = Duration::from_millis(140);
/// Lasts about 30 s, and is not refilled within a run.
const QUICK_PROBES: usize = 140;
/// For the next 40 s, and for as long as no connection opens, which costs the server nothing. A fleet at this pace
/// peaks no higher than one of plain kubeadm; see `benches/fleet.rs`.
const BRISK: Duration = Duration::from_millis(900);
const BRISK_PROBES: usize = 30;
/// A mean of 6 s, a little slower than kubeadm's own 5 s poll.
const SLOWEST: Duration = Duration::from_secs(4);
const GIVING_WAY: Duration = Duration::from_secs(40);

/// How long to wait for a connection to a server that has not failed yet.
pub const FIRST_CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);

/// Differs from machine to machine, so that a fleet does not retry in step.
pub fn random_seed() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}

pub fn exponential(from: Duration, factor: f32, to: Duration, seed: u64) -> ExponentialBackoff {
    let builder = ExponentialBuilder::new().with_min_delay(from).with_factor(factor).with_max_delay(to);
    builder.with_jitter().with_jitter_seed(seed).without_max_times().build()
}

/// How long a mere report waits once the server has throttled it, so that other nodes' joins go first.
pub fn after_throttled_report(seed: u64) -> Duration {
    exponential(GIVING_WAY, 1.0, GIVING_WAY, seed).next().unwrap_or(GIVING_WAY)
}

/// Paces the probes of one server: quick while an outage is young, slow once it is old or the server is struggling.
pub struct Pace {
    quick: Chain<ConstantBackoff, ConstantBackoff>,
    unconnected: ExponentialBackoff,
    slow: ExponentialBackoff,
    probes: usize,
    is_quick: bool,
}

impl Pace {
    pub fn new(seed: u64) -> Self {
        let constant = |delay, times| {
            ConstantBuilder::new().with_delay(delay).with_max_times(times).with_jitter().with_jitter_seed(seed).build()
        };
        let quick = constant(QUICK, QUICK_PROBES).chain(constant(BRISK, BRISK_PROBES));
        let slow = exponential(Duration::from_millis(700), 1.6, SLOWEST, !seed);
        Self {
            quick,
            unconnected: exponential(BRISK, 1.0, BRISK, seed.rotate_left(1)),
            slow,
            probes: 0,
            is_quick: true,
        }
    }

    /// The wait after a probe that took `took` and failed with `error`, if HTTP was what failed.
    pub fn after(&mut self, error: Option<&http::Error>, took: Duration) -> Duration {
        self.probes += 1;
        let is_overload = error.is_some_and(http::Error::is_overload);
        let quick = if is_overload { None } else { self.quick.next() };
        self.is_quick = quick.is_some_and(|pause| pause < BRISK);
        // A slow answer is a sign of load, so only waiting on a dead route counts towards the pause.
        // A load balancer without a server behind it accepts a connection and closes it.
        let is_unconnected = error.is_some_and(|error| matches!(error.fault, http::Fault::Tcp | http::Fault::Closed));
        let (later, waited) =
            if is_unconnected { (&mut self.unconnected, took) } else { (&mut self.slow, Duration::ZERO) };
        let pause = quick.or_else(|| later.next()).unwrap_or(SLOWEST).saturating_sub(waited);
        // Retry-After is the least to wait. Adding the pause to it keeps a fleet from coming back in step.
        error
            .and_then(|error| error.retry_after)
            .map_or(pause, |least| if least > pause { least + pause / 2 } else { pause })
    }

    /// How long the next probe may wait for a connection. Most give up before the kernel would send its SYN again,
    /// and some wait long enough for a slow link.
    pub fn connect_timeout(&self) -> Duration {
        if self.probes.is_multiple_of(32) {
            FIRST_CONNECT_TIMEOUT
        } else {
            Duration::from_millis(if self.is_quick { 200 } else { 900 })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::http::Fault;

    /// The moments, in seconds, at which SYNs leave in ten minutes. A dropped one is sent again each second.
    fn syns(seed: u64, error: &http::Error, is_dropped: bool) -> Vec<f64> {
        let (mut pace, mut now, mut sent) = (Pace::new(seed), 0.0, Vec::new());
        while now < 600.0 {
            let took = if is_dropped { pace.connect_timeout() } else { Duration::ZERO };
            sent.extend((0..=took.as_secs()).map(|second| now + second as f64));
            now += (took + pace.after(Some(error), took)).as_secs_f64();
        }
        sent
    }

    #[test]
    fn a_ten_minute_outage_costs_at_most_600_connection_attempts_and_has_no_long_gap() {
        for (seed, is_dropped) in (0..200).flat_map(|seed| [(seed, false), (seed, true)]) {
            let sent = syns(seed, &http::Error::new(Fault::Tcp, ""), is_dropped);
            assert!(sent.len() <= 600, "seed {seed}: {}", sent.len());
            assert!(sent.windows(2).all(|pair| pair[1] - pair[0] < 2.0), "seed {seed}");
        }
    }

    #[test]
    fn a_struggling_server_gets_less_than_a_request_in_five_seconds() {
        for (seed, code) in (0..200).flat_map(|seed| [(seed, 429), (seed, 503)]) {
            let sent = syns(seed, &http::Error::new(Fault::Status(code), ""), false);
            assert!(sent.iter().filter(|&&at| at < 30.0).count() <= 11, "seed {seed}");
            assert!(sent.iter().filter(|&&at| (30.0..150.0).contains(&at)).count() <= 24, "seed {seed}");
        }
    }

    #[test]
    fn retry_after_is_honoured() {
        let error =
            http::Error { retry_after: Some(Duration::from_secs(20)), ..http::Error::new(Fault::Status(429), "") };
        assert!(syns(1, &error, false).windows(2).all(|pair| pair[1] - pair[0] >= 20.0));
    }
}

//! What every step works with: the machine, the stored state, the progress, the deadline and the pace.

use std::cell::{Ref, RefCell};
use std::path::Path;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};

use super::deadline::Deadline;
use super::lifecycle::Lifecycle;
use super::progress::{Progress, Source};
use super::state::{Milestone, NodeRecord, State};
use crate::base::failure::Result;
use crate::config::inputs::Config;
use crate::host::{Root, paths, store};
use crate::net::obstacle::Obstacle;
use crate::net::pace::{self, Pace};
use crate::node::facts::{self, Facts};
use crate::status::publisher::Publisher;

/// How a round has ended, if not with a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Done,
    /// Something has changed that calls for a new decision.
    Again,
    /// The same, after a pause that grows in case it keeps happening.
    Later,
}

pub struct Context<'a> {
    pub root: &'a Root,
    pub progress: Progress<'a>,
    pub deadline: Deadline,
    /// Crashes from before this are not the run's.
    pub started_at: SystemTime,
    state: RefCell<State>,
    pace: RefCell<Pace>,
}

pub fn observe(root: &Root, record: &NodeRecord) -> Lifecycle {
    let pki = record.baseline.as_ref().map_or(Path::new(paths::PKI), |baseline| &baseline.pki);
    Lifecycle::of(record, &Facts::observe(root, pki))
}

impl<'a> Context<'a> {
    pub fn new(root: &'a Root, publisher: &'a Publisher, state: State) -> Self {
        Self {
            root,
            progress: Progress::new(publisher, publisher.snapshot().cause().or(state.status.cause())),
            deadline: Deadline::new(Duration::from_millis(state.spent_millis)),
            started_at: SystemTime::now(),
            state: RefCell::new(state),
            pace: RefCell::new(Pace::new(pace::random_seed())),
        }
    }

    pub fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    pub fn record(&self) -> NodeRecord {
        self.state().node.clone()
    }

    pub fn has_reached(&self, milestone: Milestone) -> bool {
        self.state().milestones.contains(&milestone)
    }

    pub fn reach(&self, milestone: Milestone) -> Result<()> {
        self.save(|state| state.milestones.extend([milestone]))
    }

    pub fn lifecycle(&self) -> Lifecycle {
        observe(self.root, &self.state().node)
    }

    /// Changes the state, durably. If the disk refuses, the change still holds for this process.
    pub fn save(&self, change: impl FnOnce(&mut State)) -> Result<()> {
        let mut state = self.state.borrow_mut();
        if !state.is_finished {
            state.status = self.progress.publisher.snapshot();
            state.spent_millis = self.deadline.spent().as_millis() as u64;
        }
        change(&mut state);
        store::save(self.root, store::STATE, &*state)
    }

    /// For a change that a full disk must not hold up. The next save makes up for it.
    pub fn save_if_possible(&self, change: impl FnOnce(&mut State)) {
        self.save(change).unwrap_or_else(|failure| tracing::warn!("{failure}"));
    }

    /// From now on a reset will show. The file comes first, or a crash in between would look like one.
    pub fn save_with_marker(&self, change: impl FnOnce(&mut State)) -> Result<()> {
        facts::write_marker(self.root)?;
        self.save(|state| {
            (state.node.has_marker, state.node.ca_written_at) = (true, None);
            change(state);
        })
    }

    /// Reads the request's config, and tells the channels of it before anything can fail.
    pub fn read_config(&self) -> Config {
        let config = Config::read(self.root, &self.state().request);
        self.progress.publisher.configure(&config.settings.report, &config.proxies);
        config
    }

    /// In memory alone.
    pub fn replace_state(&self, state: State) {
        *self.state.borrow_mut() = state;
    }

    /// Reports an obstacle, and waits as long as the server's state calls for.
    pub async fn pause(&self, source: Source, obstacle: Obstacle, probed_at: Instant) {
        self.progress.publisher.count(&obstacle.failure);
        self.progress.set_cause(source, Some(obstacle.failure));
        self.pause_after(obstacle.error.as_ref(), probed_at).await;
    }

    pub async fn pause_after(&self, error: Option<&crate::net::http::Error>, probed_at: Instant) {
        let pause = self.pace.borrow_mut().after(error, probed_at.elapsed());
        sleep(pause).await;
    }

    pub fn connect_timeout(&self) -> Duration {
        self.pace.borrow().connect_timeout()
    }
}

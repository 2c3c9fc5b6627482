//! The phase of a run and what is in its way. The engine asks here, and only ever writes the status.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use crate::base::failure::{Failure, Reason};
use crate::status::State;
use crate::status::publisher::Publisher;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    #[default]
    Prepare,
    Files,
    BeforeHooks,
    Wait,
    Download,
    Preflight,
    CheckEtcd,
    /// Any other of kubeadm's, by the tag of its lines.
    Kubeadm(String),
    ControlPlane,
    Kubelet,
    RemoveMember,
    Verify,
    AfterHooks,
}

impl Phase {
    pub fn of_kubeadm(tag: &str) -> Self {
        [Self::Preflight, Self::CheckEtcd]
            .into_iter()
            .find(|phase| phase.name() == tag)
            .unwrap_or_else(|| Self::Kubeadm(tag.to_owned()))
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Prepare => "prepare",
            Self::Files => "files",
            Self::BeforeHooks => "before-hooks",
            Self::Wait => "wait",
            Self::Download => "download",
            Self::Preflight => "preflight",
            Self::CheckEtcd => "check-etcd",
            Self::Kubeadm(tag) => tag,
            Self::ControlPlane => "control-plane",
            Self::Kubelet => "kubelet",
            Self::RemoveMember => "remove-etcd-member",
            Self::Verify => "verify",
            Self::AfterHooks => "after-hooks",
        }
    }

    /// What to blame if time runs out here, and nothing has been found in the way.
    pub fn overrun(&self) -> Failure {
        let reason = match self {
            Self::BeforeHooks | Self::AfterHooks => Reason::HookFailed,
            Self::Preflight | Self::CheckEtcd | Self::Kubeadm(_) => Reason::KubeadmFailed,
            _ => Reason::DeadlineExceeded,
        };
        Failure::new(reason, format!("still in the phase {}", self.name()))
    }
}

/// What has found a cause. Of several, the first is shown, as it is the nearest to the root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Check,
    Kubelet,
    Address,
    EtcdPod,
    Membership,
    Pods,
    Endpoint,
    Download,
    Cluster,
    Registration,
    /// It lasts until the next phase.
    Step,
}

pub struct Progress<'a> {
    pub publisher: &'a Publisher,
    tracked: RefCell<Tracked>,
}

#[derive(Default)]
struct Tracked {
    phase: Phase,
    reached: BTreeSet<Phase>,
    causes: BTreeMap<Source, Failure>,
    /// What a run that ends now has failed on.
    latest: Option<Failure>,
}

impl<'a> Progress<'a> {
    /// A resumed run starts with the cause that it had when it was interrupted.
    pub fn new(publisher: &'a Publisher, latest: Option<Failure>) -> Self {
        let reached = [Phase::Prepare, Phase::Wait].into();
        Self { publisher, tracked: RefCell::new(Tracked { latest, reached, ..Tracked::default() }) }
    }

    pub fn phase(&self) -> Phase {
        self.tracked.borrow().phase.clone()
    }

    pub fn enter(&self, phase: Phase) {
        let mut tracked = self.tracked.borrow_mut();
        tracked.causes.remove(&Source::Step);
        let cause = tracked.causes.values().next().cloned();
        if tracked.reached.insert(phase.clone()) {
            tracked.latest = cause.clone();
        }
        self.publisher.update(|status| {
            // Each new look at a standing cause starts there, and would fill the timeline.
            if cause.is_none() || phase != Phase::Prepare {
                status.enter(phase.name());
            }
            if cause.is_some() {
                status.state = State::Waiting;
                status.set_cause(cause.as_ref());
            }
        });
        tracked.phase = phase;
    }

    /// Takes one source's word on what is in the way, or that nothing is any more.
    pub fn set_cause(&self, source: Source, cause: Option<Failure>) {
        let mut tracked = self.tracked.borrow_mut();
        let had_one = tracked.causes.remove(&source).is_some();
        tracked.causes.extend(cause.map(|cause| (source, cause)));
        match tracked.causes.values().next().cloned() {
            Some(root) => {
                self.publisher.waiting(&root);
                tracked.latest = Some(root);
            }
            None if had_one => {
                tracked.latest = None;
                self.publisher.update(|status| {
                    status.state = State::Running;
                    status.set_cause(None);
                });
            }
            None => {}
        }
    }

    /// For a cause that explains the delay by itself, whatever was seen before.
    pub fn set_only_cause(&self, source: Source, cause: Failure) {
        self.clear_causes();
        self.set_cause(source, Some(cause));
    }

    /// For what is normal for a while, and is worth telling only if the run ends on it.
    pub fn keep_for_the_end(&self, cause: Failure) {
        self.tracked.borrow_mut().latest = Some(cause);
    }

    pub fn clear_causes(&self) {
        self.tracked.borrow_mut().causes.clear();
    }

    pub fn cause_from(&self, source: Source) -> Option<Failure> {
        self.tracked.borrow().causes.get(&source).cloned()
    }

    pub fn root_cause(&self) -> Option<Failure> {
        self.tracked.borrow().causes.values().next().cloned()
    }

    pub fn has_cause(&self, reason: Reason) -> bool {
        self.tracked.borrow().causes.values().any(|cause| cause.reason == reason)
    }

    /// What to tell if time runs out now.
    pub fn last_cause(&self) -> Option<Failure> {
        self.root_cause().or_else(|| self.tracked.borrow().latest.clone())
    }

    pub fn warn(&self, warning: &str) {
        self.publisher.note(|status| status.warn(warning));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubeadm_is_blamed_for_a_delay_only_in_its_own_phases() {
        assert_eq!(Phase::of_kubeadm("control-plane").overrun().reason, Reason::KubeadmFailed);
        assert_eq!(Phase::AfterHooks.overrun().reason, Reason::HookFailed);
        for own in [Phase::Wait, Phase::Download, Phase::ControlPlane, Phase::Kubelet, Phase::Verify] {
            assert_eq!(own.overrun().reason, Reason::DeadlineExceeded);
        }
    }
}

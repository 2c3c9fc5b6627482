//! What a run must remember because it cannot be seen on the node.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::base::failure::{Exit, Reason, Result};
use crate::base::secret::CommandLine;
use crate::config::request::Request;
use crate::host::{Root, machine, store};
use crate::kubeadm::Role;
use crate::net::pki::sha256;
use crate::node::leftovers::Baseline;
use crate::status::BootstrapStatus;
use crate::status::publisher::now;

/// How many earlier runs' results are kept for callers that have not fetched theirs yet.
const MOST_RESULTS: usize = 8;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct State {
    pub request: Request,
    /// Of the deadline.
    pub spent_millis: u64,
    /// How often each reason that is retried a few times has come up.
    pub strikes: BTreeMap<Reason, u32>,
    /// How often the run has begun to clean up after giving up.
    pub cleanups: u32,
    /// What an upgrade or a leave has done that cannot be seen afterwards.
    pub milestones: BTreeSet<Milestone>,
    /// The phases that this kubeadm has said it does not have.
    pub unknown_phases: BTreeSet<String>,
    /// Whether the request has had its answer, which is then in `status`.
    pub is_finished: bool,
    pub status: BootstrapStatus,
    /// The answers to the latest requests, newest first.
    pub results: Vec<BootstrapStatus>,
    pub node: NodeRecord,
}

/// Outlives a request, since the node's files do. Only `lifecycle` says what it means.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeRecord {
    /// Set before kubeadm first runs.
    #[serde(rename = "footprint")]
    pub baseline: Option<Baseline>,
    pub finished_hooks: Vec<FinishedHook>,
    pub kubeadm_succeeded: bool,
    pub skipped_kubelet_start: bool,
    /// Of what the kubelet was last started with.
    #[serde(rename = "kubeletSettings")]
    pub kubelet_settings_digest: String,
    /// Of the names and addresses that an init's certificates were made for.
    #[serde(rename = "certified")]
    pub cert_inputs_digest: String,
    pub etcd_endpoints: Vec<String>,
    /// Whether the marker file has been written, which `kubeadm reset` removes.
    pub has_marker: bool,
    /// When the CA had been written, as of the end of a failed run. Release 0.1.0 had this in place of the marker.
    #[serde(rename = "leftAs")]
    pub ca_written_at: Option<String>,
    pub joined: Option<Joined>,
    /// What it joined as.
    pub role: Role,
    /// The disk came from another machine on which kubeadm had run.
    pub is_clone: bool,
    /// Where the certificates and the data of a node that is leaving are.
    pub leaving: Option<Baseline>,
    /// The node has been reset, and nothing has been asked since.
    pub was_reset: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Joined {
    ByAgent,
    Adopted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Milestone {
    Checked,
    /// The cluster's part of the upgrade is this node's, even once it shows as begun.
    IsFirst,
    ControlPlaneUpgraded,
    KubeadmDone,
    /// The kubelet's binary is one that the agent has put there, so the old one can go back.
    KubeletReplaced,
    /// A kubelet of a new minor version is being started, and the control plane has to restart for it.
    HandingOver,
    /// The cluster ends with this node.
    IsLast,
    MemberGone,
    NodeGone,
    #[serde(other)]
    Unknown,
}

impl Milestone {
    pub fn outlasts_a_failure(self) -> bool {
        matches!(self, Self::IsFirst | Self::IsLast | Self::MemberGone | Self::NodeGone)
    }
}

impl State {
    /// The stored state. Of one that came with another machine's disk, only that fact is left.
    pub fn load(root: &Root) -> Result<Self> {
        let blank = Self { is_finished: true, ..Self::default() };
        Ok(match store::load::<Self>(root, store::STATE)? {
            None => blank,
            Some(state) if state.request.machine == machine::identity(root) => state,
            Some(Self { node, .. }) => {
                let is_clone = node.is_clone || node.baseline.is_some() || node.joined.is_some();
                Self { node: NodeRecord { is_clone, ..NodeRecord::default() }, ..blank }
            }
        })
    }

    pub fn has_request(&self) -> bool {
        !self.request.id.is_empty()
    }

    pub fn has_failed(&self) -> bool {
        self.is_finished && self.status.exit_code != Some(Exit::Success as u8)
    }

    pub fn finish(&mut self, status: BootstrapStatus) {
        if self.result_of(&status.run_id).is_none() {
            let mut result = BootstrapStatus { timeline: Vec::new(), log: None, ..status.clone() };
            result.record(now(), 0.0);
            self.results.insert(0, result);
            self.results.truncate(MOST_RESULTS);
        }
        (self.is_finished, self.status) = (true, status);
    }

    pub fn result_of(&self, run_id: &str) -> Option<&BootstrapStatus> {
        self.results.iter().find(|result| result.run_id == run_id)
    }
}

/// The digest of a hook's stage and command, whose arguments may be secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<String>")]
pub struct FinishedHook([String; 1]);

impl FinishedHook {
    pub fn new(stage: &str, command: &CommandLine) -> Self {
        [&[stage.to_owned()], command.expose()].concat().into()
    }
}

/// Release 0.1.0 stored the words themselves.
impl From<Vec<String>> for FinishedHook {
    fn from(words: Vec<String>) -> Self {
        Self(words.try_into().unwrap_or_else(|words: Vec<String>| [sha256(words.join("\0").as_bytes())]))
    }
}

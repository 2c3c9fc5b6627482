//! Why a run is not getting on: a stable reason, a message that names the thing at fault, and what to do.

use std::fmt;

use nix::errno::Errno;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::redact::redact;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// The cause of a delay or a failure. Later releases may add reasons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(remote = "Self")]
#[schemars(!remote, transform = as_plain_enum)]
pub enum Reason {
    ApiUnreachable,
    ClockSkew,
    TokenNotAccepted,
    ContainerRuntimeUnavailable,
    ImagePullFailed,
    CertificatesUnavailable,
    KubeletUnhealthy,
    ControlPlaneUnhealthy,
    EtcdUnhealthy,
    EtcdLearnerBlocked,
    NodeNameTaken,
    ConfigUnavailable,
    DownloadFailed,
    ChecksumMismatch,
    BinaryOwnedByPackage,
    ConfigInvalid,
    CaHashMismatch,
    VersionSkew,
    CertificateKeyWrong,
    AlreadyJoinedElsewhere,
    FileConflict,
    RestartFailed,
    PreflightFailed,
    HookFailed,
    KubeadmFailed,
    HostError,
    PodSandboxFailed,
    AccessDenied,
    AddressUnavailable,
    ClusterLeftovers,
    NodeDeleted,
    KubeletCertificateUnusable,
    NodeReset,
    Replaced,
    AwaitingTurn,
    NodeNotDrained,
    LastControlPlane,
    QuorumAtRisk,
    DeadlineExceeded,
    /// Of a later release, found in the state after a rollback.
    #[serde(skip)]
    Unknown(&'static str),
}

/// schemars wraps the names in a `oneOf` because of `Unknown`, although it skips that.
fn as_plain_enum(schema: &mut schemars::Schema) {
    if let Some(serde_json::Value::Object(names)) = schema.remove("oneOf").map(|mut only| only[0].take()) {
        schema.ensure_object().extend(names);
    }
}

impl Serialize for Reason {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Reason {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        let known = Self::deserialize(serde::de::value::StrDeserializer::<D::Error>::new(&name));
        // A few leaked bytes, in a rare case, let `Reason` stay `Copy`.
        Ok(known.unwrap_or_else(|_| Self::Unknown(presentable(&name).leak())))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retried {
    UntilDeadline,
    AFewTimes,
    Never,
}

/// The process exit codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Agent = 1,
    BadInput = 2,
    Permanent = 3,
    Deadline = 4,
    FileConflict = 5,
    ChangesPending = 6,
}

impl Reason {
    pub fn retried(self) -> Retried {
        use Reason::*;
        match self {
            ApiUnreachable
            | ClockSkew
            | TokenNotAccepted
            | ContainerRuntimeUnavailable
            | PodSandboxFailed
            | ImagePullFailed
            | DownloadFailed
            | CertificatesUnavailable
            | KubeletUnhealthy
            | ControlPlaneUnhealthy
            | EtcdUnhealthy
            | EtcdLearnerBlocked
            | NodeNameTaken
            | AccessDenied
            | AwaitingTurn
            | DeadlineExceeded
            | AddressUnavailable
            | ClusterLeftovers
            | NodeDeleted
            | KubeletCertificateUnusable
            | Unknown(_)
            | ConfigUnavailable => Retried::UntilDeadline,
            PreflightFailed | HookFailed | KubeadmFailed | HostError => Retried::AFewTimes,
            ConfigInvalid
            | ChecksumMismatch
            | BinaryOwnedByPackage
            | CaHashMismatch
            | VersionSkew
            | CertificateKeyWrong
            | AlreadyJoinedElsewhere
            | FileConflict
            | NodeReset
            | NodeNotDrained
            | LastControlPlane
            | QuorumAtRisk
            | Replaced
            | RestartFailed => Retried::Never,
        }
    }

    /// Whether kubeadm may have seen only that something timed out, where the agent's watches have seen why.
    pub fn may_be_symptom(self) -> bool {
        use Reason::*;
        matches!(
            self,
            KubeletUnhealthy
                | ControlPlaneUnhealthy
                | EtcdUnhealthy
                | EtcdLearnerBlocked
                | ApiUnreachable
                | KubeadmFailed
        )
    }

    /// A reason that is retried until the deadline can only have ended a run there.
    pub fn exit(self) -> Exit {
        match self {
            Reason::ConfigInvalid => Exit::BadInput,
            Reason::FileConflict => Exit::FileConflict,
            Reason::HostError => Exit::Agent,
            _ if self.retried() == Retried::UntilDeadline => Exit::Deadline,
            _ => Exit::Permanent,
        }
    }

    fn usual_hint(self) -> &'static str {
        use Reason::*;
        match self {
            ApiUnreachable => "check the endpoint, its load balancer, and the firewall between it and this machine",
            ClockSkew => "set this machine's clock, for example by enabling NTP",
            TokenNotAccepted => {
                "create a token with `kubeadm token create` on a control-plane node and give it to this one"
            }
            ContainerRuntimeUnavailable => "start the container runtime, and check nodeRegistration.criSocket",
            PodSandboxFailed => "correct the container runtime's config and restart it; its journal has more",
            ImagePullFailed => {
                "check the image's name, and the runtime's access to the registry and its proxy settings"
            }
            CertificatesUnavailable => {
                "run `kubeadm init phase upload-certs --upload-certs --certificate-key KEY` on a control-plane node, \
                 or put the CAs in /etc/kubernetes/pki"
            }
            KubeletUnhealthy => "correct the kubelet's arguments or configuration; `journalctl -u kubelet` has its log",
            ControlPlaneUnhealthy => "correct the component's arguments or patches; its log is in /var/log/pods",
            EtcdUnhealthy => "check that every etcd member runs, and that ports 2379 and 2380 are open between them",
            EtcdLearnerBlocked => "wait for the other node to finish, or remove its learner if the node is gone",
            NodeNameTaken => "choose another nodeRegistration.name, or delete the old Node if its machine is gone",
            ConfigUnavailable => "publish the config, or correct its address and credentials",
            DownloadFailed => "check kubernetes.mirror, and this machine's route or proxy to it",
            ChecksumMismatch => {
                "nothing was installed; check the mirror, and that the checksum is for this version and CPU"
            }
            BinaryOwnedByPackage => "install that version with the package manager, or remove the package",
            ConfigInvalid => "correct the config and run the command again; `kubeadm-agent validate` lists every fault",
            CaHashMismatch => "take the hash from `kubeadm token create --print-join-command`, and check the endpoint",
            VersionSkew => "install the kubeadm version that the cluster runs",
            CertificateKeyWrong => "use the key that the last `kubeadm init phase upload-certs` printed",
            AlreadyJoinedElsewhere => "a join never resets a node: use a fresh machine, or run `kubeadm reset` first",
            FileConflict => "undo the edit, or set resolveConflicts to Overwrite or Preserve",
            RestartFailed => "correct the layer; the previous files are back in place",
            PreflightFailed => "fix what the check names",
            HookFailed => "fix the hook, then run `kubeadm-agent retry`",
            AccessDenied => "check the credential and its RBAC rules, and any proxy in front of the API server",
            AddressUnavailable => "give this machine the address, or name one that it has",
            ClusterLeftovers => "remove the file, or run `kubeadm reset`",
            NodeDeleted => "to register it again, run `kubeadm-agent join` with a valid token",
            KubeletCertificateUnusable => "run `kubeadm-agent join` with a valid token to get a new one",
            NodeReset => "run `kubeadm-agent join` or `kubeadm-agent init` to make it a node again",
            Replaced => "`kubeadm-agent wait` follows the later one",
            AwaitingTurn => "nothing, unless that node is stuck; `kubeadm-agent status` there says",
            NodeNotDrained => "run `kubectl drain` for this node first, or pass --allow-running-pods",
            QuorumAtRisk => "bring them back, or remove those that are gone for good; nothing has been changed",
            LastControlPlane => "pass --force to end the cluster",
            DeadlineExceeded => "raise retry.deadline, and run the command again",
            Unknown(_) => "see the manual of the release that reported it",
            KubeadmFailed => "`kubeadm-agent bundle` collects kubeadm's whole output",
            HostError => "check permissions and free disk space; most commands need root",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown(name) => f.write_str(name),
            known => fmt::Debug::fmt(known, f),
        }
    }
}

/// The crate's one error type. Its texts are redacted, on one line and bounded, so any channel may carry them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
    pub hint: String,
}

impl Failure {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason, message: presentable(message.as_ref()), hint: reason.usual_hint().to_owned() }
    }

    pub fn config(message: impl AsRef<str>) -> Self {
        Self::new(Reason::ConfigInvalid, message)
    }

    pub fn host(message: impl AsRef<str>) -> Self {
        Self::new(Reason::HostError, message)
    }

    pub fn hint(self, hint: impl AsRef<str>) -> Self {
        Self { hint: presentable(hint.as_ref()), ..self }
    }

    pub fn is_full_disk(&self) -> bool {
        let errors = [Errno::ENOSPC, Errno::EDQUOT].map(|errno| std::io::Error::from(errno).to_string());
        self.reason == Reason::HostError && errors.iter().any(|error| self.message.contains(error))
    }

    /// The message, cut so that it can be read at a glance with its hint. A list of faults in files stays whole.
    pub fn brief(&self) -> String {
        if matches!(self.reason, Reason::ConfigInvalid | Reason::FileConflict) {
            return self.message.clone();
        }
        shorten(&self.message, LONGEST_CAUSE.saturating_sub(self.hint.len()).max(LONGEST_CAUSE / 4))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason, self.message)
    }
}

impl std::error::Error for Failure {}

const LONGEST_MESSAGE: usize = 4000;
/// Of a message and its hint together.
const LONGEST_CAUSE: usize = 390;

/// Cuts from the middle, since an error starts with what failed and ends with why.
pub fn shorten(text: &str, length: usize) -> String {
    const GAP: &str = " ... ";
    if text.len() <= length {
        return text.to_owned();
    }
    let half = (length - GAP.len()) / 2;
    let (head, tail) = (&text[..text.floor_char_boundary(half)], &text[text.ceil_char_boundary(text.len() - half)..]);
    let head = head.rsplit_once(' ').map_or(head, |(words, _)| words);
    [head, GAP, tail.split_once(' ').map_or(tail, |(_, words)| words)].concat()
}

/// Makes foreign text fit for a terminal, a unit's status line or an Event.
pub fn presentable(text: &str) -> String {
    let mut line = String::new();
    for character in redact(text).trim().chars() {
        match character {
            _ if line.len() >= LONGEST_MESSAGE => return line + "...",
            '\n' | '\t' => line.push(' '),
            _ if character.is_control() => line.extend(character.escape_default()),
            _ => line.push(character),
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_cannot_drive_a_terminal_or_add_a_line() {
        let failure = Failure::config("a\nREADY=1\x1b[2J abcdef.0123456789abcdef");
        assert_eq!(failure.message, "a READY=1\\u{1b}[2J abcdef.REDACTED");
    }

    #[test]
    fn the_manual_lists_every_reason_with_its_exit_code() {
        let manual = include_str!("../../docs/status.md");
        let schema = schemars::schema_for!(Reason);
        for name in schema.get("enum").unwrap().as_array().unwrap() {
            let reason: Reason = serde_json::from_value(name.clone()).unwrap();
            let row = manual.lines().find(|line| line.starts_with(&format!("| `{reason}` |")));
            assert!(row.is_some_and(|row| row.ends_with(&format!("| {} |", reason.exit() as u8))), "{reason}");
        }
    }
}

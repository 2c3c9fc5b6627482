//! Reads kubeadm's output: which phase it is in, and why it failed.

use crate::base::failure::{Failure, Reason};

/// The first match wins, so the particular stands before the general.
const CAUSES: [(Reason, &[&str]); 14] = [
    (Reason::CaHashMismatch, &["none of the public keys"]),
    (Reason::CertificateKeyWrong, &["error decoding secret data with provided key"]),
    (
        Reason::VersionSkew,
        &[
            "only supports deploying clusters with the control plane version",
            "is lower than kubeadm can support",
            "only supports external etcd version",
            "the kubelet version is higher",
            "[ERROR KubernetesVersion]",
        ],
    ),
    (
        Reason::ContainerRuntimeUnavailable,
        &["container runtime is not running", "[ERROR CRI]", "failed to create new CRI runtime service"],
    ),
    (Reason::ImagePullFailed, &["[ERROR ImagePull]"]),
    (Reason::EtcdUnhealthy, &["[ERROR ExternalEtcdVersion]"]),
    (Reason::PreflightFailed, &["[ERROR ", "doesn't have a stable controlPlaneEndpoint"]),
    (Reason::ClockSkew, &["certificate has expired or is not yet valid"]),
    (Reason::TokenNotAccepted, &["JWS signature", "Unauthorized"]),
    (
        Reason::CertificatesUnavailable,
        &[
            "kubeadm-certs",
            "failure loading certificate",
            "failure loading key",
            "the Secret does not include the required certificate",
        ],
    ),
    (Reason::NodeNameTaken, &["already exists in the cluster"]),
    (Reason::EtcdLearnerBlocked, &["too many learner members"]),
    (
        Reason::EtcdUnhealthy,
        &[
            "etcdserver:",
            "etcd cluster is not healthy",
            "with etcd",
            "etcd-join:",
            "control-plane-join/etcd:",
            "check-etcd:",
        ],
    ),
    (
        Reason::KubeletUnhealthy,
        &[
            "10248/healthz",
            "waiting for the kubelet",
            "TLS bootstrap",
            "kubelet-start: context deadline exceeded",
            "kubelet-start: timed out",
        ],
    ),
];

/// By the start of a check's name. Only a check that a working node can fail may be ignored.
const PREFLIGHT_HINTS: [(&str, &str); 10] = [
    ("FileContent--proc-sys-net-bridge", "load the module br_netfilter, and set that sysctl to 1"),
    ("FileContent--proc-sys", "set that sysctl to 1, also in /etc/sysctl.d"),
    ("FileAvailable", "an earlier cluster has left it; run `kubeadm reset` if that one is gone for good"),
    ("DirAvailable", "move away what is in it, or name a subdirectory as etcd.local.dataDir"),
    ("Port-", "stop the program that listens there; `ss -ltnp` names it"),
    ("FileExisting", "install that program"),
    ("KubeletVersion", "install the kubelet, on kubeadm's PATH"),
    ("Swap", "turn swap off"),
    ("NumCPU", "use a larger machine, or list NumCPU in nodeRegistration.ignorePreflightErrors"),
    ("Mem", "use a machine with more memory"),
];

const UNREACHABLE: [&str; 14] = [
    "failed to request the cluster-info",
    "dial tcp",
    "connection refused",
    "connection reset",
    "Client.Timeout",
    "i/o timeout",
    "TLS handshake timeout",
    "EOF",
    "http2:",
    "context deadline",
    "the server is currently unable",
    "an error on the server",
    "too many requests",
    "the server was unable to return a response",
];

const BAD_CONFIG: [&str; 9] = [
    "unmarshal",
    "Invalid value",
    "Required value",
    "Unsupported value",
    "unknown flag",
    "unknown shorthand flag",
    "can not mix",
    "invalid phase name",
    "no kind",
];

/// The tag of a progress line such as `[kubelet-start] Starting the kubelet`.
pub fn phase(line: &str) -> Option<&str> {
    let (tag, _) = line.strip_prefix('[')?.split_once("] ")?;
    // Patches are applied within other phases.
    (tag.len() <= 40
        && !["", "patches"].contains(&tag)
        && tag.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-'))
    .then_some(tag)
}

/// A preflight warning, such as that swap is on or that NO_PROXY misses the cluster's ranges.
pub fn warning(line: &str) -> Option<String> {
    let (check, text) = line.trim().strip_prefix("[WARNING ")?.split_once("]: ")?;
    // These are the errors that the agent excuses on a retry.
    let is_leftover = ["FileAvailable-", "DirAvailable-", "Port-"].iter().any(|kind| check.starts_with(kind));
    (!is_leftover).then(|| format!("kubeadm's check {check}: {text}"))
}

/// Whether a line of standard error can be part of the final error, and is not a log line.
pub fn is_error_text(line: &str) -> bool {
    let line = line.trim();
    let is_klog = line.starts_with(['I', 'W', 'E'])
        && line.get(1..5).is_some_and(|date| date.bytes().all(|byte| byte.is_ascii_digit()));
    let is_stack = line.starts_with("k8s.io/")
        || line.starts_with("github.com/")
        || line.starts_with("runtime.")
        || line.contains(".go:")
        || line.contains(".s:");
    let is_advice = ["{\"level\"", "[WARNING", "To see the stack", "[preflight] If you know", "[preflight] Some fatal"]
        .iter()
        .any(|start| line.starts_with(start));
    !(line.is_empty() || is_klog || is_stack || is_advice)
}

/// kubeadm has written all of the kubelet's files by then.
pub fn starts_kubelet(line: &str) -> bool {
    line == "[kubelet-start] Starting the kubelet"
}

/// The phase name that this kubeadm does not have, if that is why it stopped.
pub fn unknown_phase(message: &str) -> Option<&str> {
    message.split_once("invalid phase name: ")?.1.split_whitespace().next()
}

/// Whether a join found a certificate in place that lacks a name or address it needs.
pub fn is_outdated_certificate(message: &str) -> bool {
    message.contains(" is invalid: x509: certificate is ")
}

/// `errors` are the last lines for which `is_error_text` holds.
pub fn classify(errors: &[String]) -> Failure {
    let checks: Vec<_> = errors.iter().map(|line| line.trim()).filter(|line| line.starts_with("[ERROR ")).collect();
    let start = errors.iter().position(|line| line.starts_with("error")).unwrap_or(0);
    let lines = if checks.is_empty() { errors[start..].iter().map(|line| line.trim()).collect() } else { checks };
    let text = lines.join(" ");
    let text = text.trim_start_matches("error: ").trim_start_matches("error execution phase ");
    let has = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    let is_before_any_phase = !errors.iter().any(|line| line.contains("error execution "));
    let reason = match CAUSES.iter().find(|(_, phrases)| has(phrases)) {
        _ if is_before_any_phase && has(&BAD_CONFIG) => Reason::ConfigInvalid,
        Some((reason, _)) => *reason,
        None if text.starts_with("wait-control-plane:") => Reason::ControlPlaneUnhealthy,
        None if has(&["is forbidden"]) => Reason::AccessDenied,
        None if has(&UNREACHABLE) => Reason::ApiUnreachable,
        None => Reason::KubeadmFailed,
    };
    // kubeadm wraps the missing file's name in a page of advice.
    let text = text.split_once("instance is not satisfied.").map_or(text, |(_, cause)| cause);
    let text = text.split("Please ensure that:").next().unwrap_or(text).trim();
    let failure = Failure::new(reason, format!("kubeadm: {}", if text.is_empty() { "printed nothing" } else { text }));
    let hint = PREFLIGHT_HINTS.iter().find(|(check, _)| text.starts_with(&format!("[ERROR {check}")));
    match hint {
        Some((_, hint)) if reason == Reason::PreflightFailed => failure.hint(hint),
        _ => failure,
    }
}

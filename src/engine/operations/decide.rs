//! The decisions of the operations on a joined node. No effects.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value as Json;

use crate::base::address;
use crate::base::failure::{Failure, Reason, Result};

/// Who holds a Lease at this moment.
pub fn holder(lease: &Json, now: Timestamp) -> Option<&str> {
    let renewed: Timestamp = lease["spec"]["renewTime"].as_str()?.parse().ok()?;
    let lasts = SignedDuration::from_secs(lease["spec"]["leaseDurationSeconds"].as_i64()?);
    lease["spec"]["holderIdentity"].as_str().filter(|holder| !holder.is_empty() && now.duration_since(renewed) < lasts)
}

/// On the Lease: when its holder started a new kubelet that had been held back.
pub const KUBELET_STARTED: &str = "kubeadm-agent/kubelet-started";
const RESTART_SECONDS: i64 = 120;

/// For how long the control plane may still be restarting under such a kubelet.
pub fn rest_of_restart(lease: &Json, now: Timestamp) -> Option<Duration> {
    let started: Timestamp = lease["metadata"]["annotations"][KUBELET_STARTED].as_str()?.parse().ok()?;
    // The time may be of a clock that was ahead.
    let passed = now.duration_since(started).as_secs().abs();
    (passed < RESTART_SECONDS).then(|| Duration::from_secs((RESTART_SECONDS - passed).unsigned_abs()))
}

/// What is known when neither this node's API server nor the cluster's endpoint gives the Lease.
#[derive(Clone, Copy, Debug, Default)]
pub struct NoApi {
    pub since: Duration,
    pub is_only_member: bool,
    pub has_expired_certificates: bool,
    /// Our etcd member runs without a leader, as while the other of two restarts its own.
    pub lacks_quorum: bool,
}

/// With no API server left to protect, a change can only help.
pub fn goes_on_without_lease(now: NoApi) -> bool {
    now.is_only_member || now.has_expired_certificates || (!now.lacks_quorum && now.since > Duration::from_secs(20))
}

/// The pods that a drain would evict, as `namespace/name`.
pub fn ordinary_pods(pods: &[Json]) -> Vec<String> {
    let is_ordinary = |pod: &&Json| {
        let mut owners = pod["metadata"]["ownerReferences"].as_array().into_iter().flatten();
        !owners.any(|owner| owner["kind"] == "DaemonSet")
            && pod["metadata"]["annotations"].get("kubernetes.io/config.mirror").is_none()
            && !["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase)
    };
    let name =
        |pod: &Json| ["namespace", "name"].map(|field| pod["metadata"][field].as_str().unwrap_or_default()).join("/");
    pods.iter().filter(is_ordinary).map(name).collect()
}

/// kubeadm points the API server of a node with its own etcd member at the loopback address.
pub fn is_stacked(etcd_servers: &str) -> bool {
    etcd_servers.split(',').any(|url| address::ip_of_url(url).is_some_and(|ip| ip.is_loopback()))
}

/// Whether the voters that stay can do without ours.
pub fn check_leaving(others: usize, others_down: usize, force: bool) -> Result<()> {
    if others == 0 && !force {
        return Err(Failure::new(Reason::LastControlPlane, "this is the cluster's last control plane"));
    }
    if others > 0 && others - others_down <= others / 2 {
        let message = format!("{others_down} of the {others} other etcd voters are down, so the quorum needs ours");
        return Err(Failure::new(Reason::QuorumAtRisk, message));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_lease_is_held_until_it_is_released_or_runs_out() {
        let lease = |holder| json!({"spec": {"holderIdentity": holder, "renewTime": "1970-01-01T00:00:00.000000Z", "leaseDurationSeconds": 60}});
        let at = |second| Timestamp::from_second(second).unwrap();
        assert_eq!(
            [holder(&lease("a"), at(59)), holder(&lease("a"), at(60)), holder(&lease(""), at(1))],
            [Some("a"), None, None]
        );
    }

    #[test]
    fn a_lease_outlasts_the_restart_that_a_new_kubelet_brings() {
        let lease = json!({"metadata": {"annotations": {KUBELET_STARTED: "1970-01-01T01:00:00Z"}}});
        let rest =
            |lease, second| rest_of_restart(lease, Timestamp::from_second(second).unwrap()).map(|rest| rest.as_secs());
        assert_eq!([3600, 3719, 3720, 0].map(|second| rest(&lease, second)), [Some(120), Some(1), None, None]);
        assert_eq!(rest(&json!({}), 3600), None);
    }

    #[test]
    fn a_node_that_may_have_lost_the_api_to_anothers_restart_waits() {
        let late = NoApi { since: Duration::from_secs(60), ..NoApi::default() };
        for (now, expected) in [
            (NoApi::default(), false),
            (NoApi { is_only_member: true, ..NoApi::default() }, true),
            (late, true),
            (NoApi { lacks_quorum: true, ..late }, false),
            (NoApi { lacks_quorum: true, has_expired_certificates: true, ..late }, true),
        ] {
            assert_eq!(goes_on_without_lease(now), expected, "{now:?}");
        }
    }

    #[test]
    fn daemons_mirrors_and_finished_pods_need_no_drain() {
        let pods = [
            json!({"metadata": {"namespace": "a", "name": "b", "ownerReferences": [{"kind": "ReplicaSet"}]}}),
            json!({"metadata": {"ownerReferences": [{"kind": "DaemonSet"}]}}),
            json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "1"}}}),
            json!({"status": {"phase": "Succeeded"}}),
        ];
        assert_eq!(ordinary_pods(&pods), ["a/b"]);
    }

    #[test]
    fn a_member_is_known_without_its_manifest() {
        let servers = ["https://127.0.0.1:2379", "https://[::1]:2379", "https://10.0.0.1:2379,https://etcd:2379"];
        assert_eq!(servers.map(is_stacked), [true, true, false]);
    }

    #[test]
    fn a_voter_leaves_only_if_a_quorum_stays() {
        for (others, down, force, expected) in [
            (0, 0, false, Some(Reason::LastControlPlane)),
            (0, 0, true, None),
            (1, 0, false, None),
            (2, 0, false, None),
            (2, 1, true, Some(Reason::QuorumAtRisk)),
            (4, 1, false, None),
            (4, 2, false, Some(Reason::QuorumAtRisk)),
        ] {
            assert_eq!(
                check_leaving(others, down, force).err().map(|failure| failure.reason),
                expected,
                "{others} {down}"
            );
        }
    }
}

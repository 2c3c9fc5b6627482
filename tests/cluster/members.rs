//! What an operator does by hand to etcd's members.

use crate::lab::{Cluster, Node, until};

pub fn member_at(cluster: &Cluster, address: &str) -> Option<serde_json::Value> {
    cluster.members().into_iter().find(|member| member["peerURLs"][0].as_str().unwrap().contains(address))
}

pub fn remove_member(cluster: &Cluster, address: &str) {
    let id = format!("{:x}", member_at(cluster, address).unwrap()["ID"].as_u64().unwrap());
    until("the removal", 1.0, || {
        cluster.lab.output(&["etcdctl", "member", "remove", &id], b"");
        member_at(cluster, address).is_none().then_some(())
    });
}

/// Leaves a cluster of one, which a new cp2 can join.
pub fn discard_cp2(node: Node) {
    let cluster = node.cluster;
    remove_member(cluster, "10.77.0.12");
    drop(node);
    cluster.kubectl("delete node cp2");
    cluster.kubectl("delete pods -nkube-system --force --field-selector spec.nodeName=cp2");
}

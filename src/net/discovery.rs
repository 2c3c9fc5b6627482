//! kubeadm's token discovery: the public cluster-info, and the signature that vouches for it.

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use serde_json::Value as Json;

use super::kube::Kubeconfig;

pub const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signature {
    Valid,
    Missing,
    Wrong,
}

pub fn kubeconfig(cluster_info: &Json) -> Option<Kubeconfig> {
    // Not yet trusted, so it may name no file of this machine.
    Kubeconfig::parse(cluster_info["data"]["kubeconfig"].as_str()?, |_| None)
}

pub fn signature(cluster_info: &Json, token: &str) -> Signature {
    let (id, secret) = token.split_once('.').unwrap_or_default();
    let data = &cluster_info["data"];
    let Some(detached) = data[format!("jws-kubeconfig-{id}")].as_str() else { return Signature::Missing };
    let (header, signature) = detached.split_once("..").unwrap_or_default();
    let signed = format!("{header}.{}", BASE64.encode(data["kubeconfig"].as_str().unwrap_or_default()));
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    match hmac::verify(&key, signed.as_bytes(), &BASE64.decode(signature).unwrap_or_default()) {
        Ok(()) => Signature::Valid,
        Err(_) => Signature::Wrong,
    }
}

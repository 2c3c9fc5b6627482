//! The self-signed certificate that a kubelet serves with if it is given no other.
//!
//! A kubelet spends a quarter of its first start on making one. The agent makes the same while kubeadm's preflight runs.

use std::path::Path;

use super::kubelet::Settings;
use crate::base::failure::Result;
use crate::base::secret::Secret;
use crate::host::fs::{self, Access};
use crate::host::{Root, paths};
use crate::net::authority;

pub struct ServingCertificate {
    chain: String,
    key: Secret,
}

impl ServingCertificate {
    /// Nothing for a kubelet that has run before.
    pub fn make(root: &Root, node_name: &str) -> Result<Option<Self>> {
        if !fs::list(&root.follow(paths::KUBELET_PKI))?.is_empty() {
            return Ok(None);
        }
        authority::self_signed_server(node_name).map(|(chain, key)| Some(Self { chain, key }))
    }

    /// For when the kubelet's settings are written. Half a pair would stop the kubelet, so the directory appears whole,
    /// and not at all if the kubelet was quicker.
    pub fn install(&self, root: &Root) -> Result<()> {
        if !Settings::read(root).signs_own_serving_certificate() {
            return Ok(());
        }
        let (directory, staged) =
            (root.at(paths::KUBELET_PKI), root.at(Path::new(paths::KUBELET_PKI).with_extension("new")));
        let written = fs::write(&staged.join("kubelet.crt"), &self.chain, Access::PUBLIC)
            .and_then(|()| fs::write(&staged.join("kubelet.key"), self.key.expose(), Access::PRIVATE))
            .and_then(|()| fs::rename(&staged, &directory));
        fs::remove_directory(&staged).and(written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::pki;

    #[test]
    fn it_is_installed_only_for_a_kubelet_that_would_make_one() {
        for (config, is_quicker, expected) in
            [("maxPods: 5", false, true), ("maxPods: 5", true, false), ("serverTLSBootstrap: true", false, false)]
        {
            let folder = tempfile::tempdir().unwrap();
            let root = Root::new(folder.path());
            let made = ServingCertificate::make(&root, "w1").unwrap().unwrap();
            fs::write(&root.at(paths::KUBELET_CONFIG), config, Access::PUBLIC).unwrap();
            let path = root.at(paths::KUBELET_PKI).join("kubelet.crt");
            if is_quicker {
                fs::write(&path, "the kubelet's", Access::PUBLIC).unwrap();
            }
            let _ = made.install(&root);
            let name = fs::peek(&path).and_then(|chain| pki::common_name(&chain));
            assert_eq!(name.is_some_and(|name| name.starts_with("w1@")), expected, "{config} {is_quicker}");
            assert!(!root.at("/var/lib/kubelet/pki.new").exists());
        }
    }
}

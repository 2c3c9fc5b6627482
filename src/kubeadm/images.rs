//! The images that a node will need, as far as a ClusterConfiguration tells.

use super::Role;
use crate::format::yaml::Node;

const USUAL_REPOSITORY: &str = "registry.k8s.io";
const CONTROL_PLANE: [&str; 3] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];

pub fn repository(configuration: &Node) -> &str {
    configuration.get_str("imageRepository").filter(|name| !name.is_empty()).unwrap_or(USUAL_REPOSITORY)
}

pub fn tag(image: &str) -> Option<&str> {
    Some(image.split('@').next()?.rsplit('/').next()?.split_once(':')?.1)
}

/// The three numbers of a tag like 3.5.16-0.
pub fn release(image: &str) -> Option<[u32; 3]> {
    let mut numbers = tag(image)?.trim_start_matches('v').split(['.', '-']).map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}

/// Those whose names are known without kubeadm. `release` is like v1.34.3.
pub fn known(role: Role, configuration: &Node, release: &str) -> Vec<String> {
    let repository = repository(configuration);
    let of_release = |name: &str| format!("{repository}/{name}:{release}");
    let mut images = Vec::new();
    if role == Role::ControlPlane {
        images.extend(CONTROL_PLANE.map(of_release));
        let of_etcd = configuration.get_str("etcd.local.imageRepository").unwrap_or(repository);
        images.extend(configuration.get_str("etcd.local.imageTag").map(|tag| format!("{of_etcd}/etcd:{tag}")));
    }
    if configuration.get_str("proxy.disabled") != Some("true") {
        images.push(of_release("kube-proxy"));
    }
    images
}

/// The rest of a control plane's. `listed` is what `kubeadm config images list` prints for the repository and release.
pub fn others(listed: &str, configuration: &Node) -> Vec<String> {
    let has_any = |fields: &[&str]| {
        fields.iter().any(|field| configuration.get(field).is_some_and(|value| value.as_str() != Some("false")))
    };
    let is_needed = |image: &&str| match image.rsplit('/').next().and_then(|name| name.split(':').next()) {
        Some("etcd") => !has_any(&["etcd.external", "etcd.local.imageTag", "etcd.local.imageRepository"]),
        Some("coredns") => !has_any(&["dns.disabled", "dns.imageTag", "dns.imageRepository"]),
        name => name == Some("pause"),
    };
    listed.lines().filter(is_needed).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::yaml::parse;

    #[test]
    fn a_registrys_port_and_a_digest_are_no_tag() {
        let images = ["r:5000/etcd:v3.5.16-0@sha256:1", "r:5000/etcd", "etcd@sha256:1", "etcd:latest"];
        assert_eq!(images.map(tag), [Some("v3.5.16-0"), None, None, Some("latest")]);
        assert_eq!(images.map(release), [Some([3, 5, 16]), None, None, None]);
    }

    #[test]
    fn only_what_the_cluster_uses_is_named() {
        let listed = "r/kube-proxy:v1\nr/coredns/coredns:1\nr/pause:2\nr/etcd:3\n";
        let control_plane = "r/kube-apiserver:v1 r/kube-controller-manager:v1 r/kube-scheduler:v1";
        for (fields, of_worker, rest) in [
            ("dns: {}", "r/kube-proxy:v1", "r/kube-proxy:v1 r/coredns/coredns:1 r/pause:2 r/etcd:3"),
            ("proxy: {disabled: true}, dns: {disabled: true}, etcd: {external: {}}", "", "r/pause:2"),
            (
                "dns: {imageTag: x}, etcd: {local: {imageRepository: e, imageTag: t}}",
                "r/kube-proxy:v1",
                "e/etcd:t r/kube-proxy:v1 r/pause:2",
            ),
        ] {
            let configuration = &parse("", &format!("{{imageRepository: r, {fields}}}")).unwrap()[0];
            assert_eq!(known(Role::Worker, configuration, "v1").join(" "), of_worker);
            let all = [known(Role::ControlPlane, configuration, "v1"), others(listed, configuration)].concat();
            assert_eq!(all.join(" "), format!("{control_plane} {rest}"));
        }
    }
}

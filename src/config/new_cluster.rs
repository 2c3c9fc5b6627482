//! The three configs of a new cluster, whose machines need nothing from each other but the cluster itself.

use std::fs::{OpenOptions, Permissions};
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::str::FromStr;

use regex_lite::Regex;

use super::agent::API_VERSION;
use super::{block_scalar, kubernetes};
use crate::base::failure::{Failure, Result};
use crate::format::layers::AGENT_KIND;
use crate::host::paths::{PKI, STATE_DIR};
use crate::host::{fs, store};
use crate::kubeadm::{CLUSTER, INIT, JOIN, V1BETA4, Version};
use crate::net::authority::ClusterSecrets;
use crate::net::pki;

/// Counted from the init, so the files do not age while they wait to be used.
pub const TOKEN_HOURS: u32 = 24;

/// `HOST:PORT`, with no character that means anything to YAML inside quotes.
#[derive(Clone)]
pub struct Endpoint(String);

/// A whole version, such as `v1.34.3`.
#[derive(Clone)]
pub struct Release(String);

fn is_like(pattern: &str, text: &str) -> bool {
    Regex::new(pattern).expect("a valid pattern").is_match(text)
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = text.rsplit_once(':').unwrap_or_default();
        let is_name = is_like(r"(?i)^([a-z0-9]([a-z0-9-]*[a-z0-9])?\.)*[a-z0-9]([a-z0-9-]*[a-z0-9])?$", host)
            && !is_like(r"^[0-9.]+$", host);
        let is_address = text.parse::<SocketAddr>().is_ok_and(|address| !address.ip().is_unspecified());
        let is_port = is_like("^[1-9]", port) && port.parse::<u16>().is_ok();
        if is_port && (is_name || (is_address && !text.contains('%'))) {
            Ok(Self(text.to_lowercase()))
        } else {
            Err("expected HOST:PORT without https://, like api.example.com:6443 or [fd00::1]:6443")
        }
    }
}

impl FromStr for Release {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let release = kubernetes::release(text).ok_or("expected a whole version, like v1.34.3")?;
        let is_known = release.parse().is_ok_and(|version: Version| version >= Version::OLDEST);
        is_known.then_some(Self(release)).ok_or_else(|| format!("the oldest version supported is {}", Version::OLDEST))
    }
}

/// Each file's name and text.
pub fn configs(
    endpoint: &Endpoint,
    release: Option<&Release>,
    secrets: &ClusterSecrets,
) -> [(&'static str, String); 3] {
    let (Endpoint(endpoint), token, key) = (endpoint, secrets.token.expose(), secrets.certificate_key.expose());
    // An init takes its kubernetesVersion from this, so one layer can change both.
    let binaries = release.map(|Release(release)| format!("kubernetes:\n  version: {release}\n")).unwrap_or_default();
    let agent = format!("---\napiVersion: {API_VERSION}\nkind: {AGENT_KIND}\n{binaries}");
    let [ca, ca_key] = [&secrets.ca, secrets.ca_key.expose()].map(|pem| block_scalar::emit(pem, 4));
    let (pin, scratch) = (pki::pins(&secrets.ca).concat(), store::SCRATCH);
    let init = format!(
        "# The first control plane. For one machine only. Whoever reads this file owns the cluster.
apiVersion: {V1BETA4}
kind: {INIT}
bootstrapTokens:
  - token: \"{token}\"
    ttl: {TOKEN_HOURS}h
certificateKey: \"{key}\"
---
apiVersion: {V1BETA4}
kind: {CLUSTER}
controlPlaneEndpoint: \"{endpoint}\"
{agent}files:
  - path: {PKI}/ca.crt
    merge: Replace
    content: {ca}  - path: {PKI}/ca.key
    merge: Replace
    sensitive: true
    content: {ca_key}hooks:
  # Lets the other control planes in, once this one is verified.
  after:
    - command: [kubeadm, init, phase, upload-certs, --upload-certs, --skip-certificate-key-print,
        --config, {STATE_DIR}/{scratch}/kubeadm.yaml]
"
    );
    let join = format!(
        "apiVersion: {V1BETA4}
kind: {JOIN}
discovery:
  bootstrapToken:
    apiServerEndpoint: \"{endpoint}\"
    token: \"{token}\"
    caCertHashes: [\"{pin}\"]
"
    );
    let agent = if release.is_some() { &agent } else { "" };
    let control_plane =
        format!("# Any further control plane.\n{join}controlPlane:\n  certificateKey: \"{key}\"\n{agent}");
    [
        ("init.yaml", init),
        ("control-plane.yaml", control_plane),
        ("worker.yaml", format!("# Any worker.\n{join}{agent}")),
    ]
}

/// Writes all of the files or none, and never over an earlier one, which may be the only copy of a cluster's CA.
pub fn write(directory: &Path, files: &[(&str, String)]) -> Result<()> {
    let refusal = |message: String| Failure::config(message).hint("give --output a new directory");
    if let Some(path) = files.iter().map(|(name, _)| directory.join(name)).find(|path| path.symlink_metadata().is_ok())
    {
        return Err(refusal(format!("{} exists, and may belong to a running cluster", path.display())));
    }
    fs::make_directory(directory, 0o700)?;
    if directory.metadata().map_err(fs::failed("read", directory))?.permissions().mode() & 0o077 != 0 {
        // Others may need to reach what is already there.
        if !fs::list(directory)?.is_empty() {
            return Err(refusal(format!("{} is open to other users, and holds other files", directory.display())));
        }
        std::fs::set_permissions(directory, Permissions::from_mode(0o700)).map_err(fs::failed("close", directory))?;
    }
    let mut created = Vec::new();
    let written = files.iter().try_for_each(|(name, text)| {
        let path = directory.join(name);
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        let mut file = file.map_err(fs::failed("create", &path))?;
        created.push(path.clone());
        file.write_all(text.as_bytes()).map_err(fs::failed("write", &path))
    });
    if written.is_err() {
        return created.iter().try_for_each(|path| fs::remove(path)).and(written);
    }
    fs::sync_all(created)
}

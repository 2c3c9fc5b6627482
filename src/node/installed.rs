//! The kubeadm that is installed.

use std::path::PathBuf;
use std::time::Duration;

use crate::failure::{Failure, Reason, Result};
use crate::host::process::{Command, find_kubeadm};
use crate::kubeadm::Version;
use crate::store::Request;

/// The kubeadm on a request's PATH.
pub struct Kubeadm {
    pub path: PathBuf,
    pub version: Version,
}

impl Kubeadm {
    pub async fn find(request: &Request) -> Result<Self> {
        let path = find_kubeadm(request.environment.get("PATH").map_or("/usr/local/bin:/usr/bin", String::as_str))?;
        let command = Command::new(&path, ["version", "-o", "short"]).within(&request.environment, &request.folder);
        let version =
            command.output(Duration::from_secs(60)).await.and_then(|text| text.parse().map_err(Failure::host));
        Ok(Self { version: version.map_err(|failure| Failure::new(Reason::KubeadmFailed, failure.message))?, path })
    }
}

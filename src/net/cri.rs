//! Asks the container runtime for its version, which is one empty gRPC call.

use std::path::Path;
use std::time::Duration;

use super::http::root_cause;

/// Where kubeadm looks when the config names no socket.
pub const USUAL_SOCKETS: [&str; 3] =
    ["/var/run/containerd/containerd.sock", "/var/run/crio/crio.sock", "/var/run/cri-dockerd.sock"];

const EMPTY_MESSAGE: &[u8] = &[0; 5];
const UNIMPLEMENTED: &str = "12";

#[derive(Debug, PartialEq, Eq)]
pub enum Fault {
    /// The daemon answers, but its CRI plugin is off or did not load.
    NoCri,
    Down(String),
}

pub async fn check(socket: &Path) -> Result<(), Fault> {
    let down = |error: reqwest::Error| Fault::Down(root_cause(&error));
    let client = reqwest::Client::builder().tls_certs_only([]).no_proxy().unix_socket(socket).http2_prior_knowledge();
    let request = client
        .timeout(Duration::from_secs(2))
        .build()
        .map_err(down)?
        .post("http://localhost/runtime.v1.RuntimeService/Version");
    let response = request
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(EMPTY_MESSAGE)
        .send()
        .await
        .map_err(down)?;
    // A call that fails has no body, so its status comes with the headers.
    let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
    match header("grpc-status") {
        None | Some("0") => Ok(()),
        Some(UNIMPLEMENTED) => Err(Fault::NoCri),
        Some(code) => Err(Fault::Down(header("grpc-message").unwrap_or(code).to_owned())),
    }
}

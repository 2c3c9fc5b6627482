//! What in the cluster's etcd keeps a new member from being added or promoted.

use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;

use super::discovery::Found;
use super::job::Job;
use super::name::Verdict;
use crate::base::failure::{Failure, Reason, Result};
use crate::format::args::Component;
use crate::host::{Root, fs, paths};
use crate::kubeadm::{Action, Role};
use crate::net::etcd::Member;
use crate::net::http::{Client, Tls, Trust};
use crate::net::pki;
use crate::net::proxy::Proxies;
use crate::node::membership::{self, View};
use crate::node::pods::manifest_path;

const ADMINS: &str = "kubeadm:cluster-admins";

fn removal(view: &View, pki: &Path, member: &Member) -> String {
    let (url, pki, id) = (view.via.url(), pki.join("etcd"), member.hex_id());
    format!(
        "if that node is gone for good, run on a control plane: etcdctl --endpoints {url} --cacert {0}/ca.crt \
         --cert {0}/peer.crt --key {0}/peer.key member remove {id}",
        pki.display()
    )
}

/// Current kubeadm would start an empty etcd under such a member's ID, which can cost the cluster its data.
pub fn check_address_is_free(view: &View, pki: &Path) -> Result<()> {
    // One that has never started has no data to lose, and may be ours.
    let Some(voter) = view.ours.as_ref().filter(|member| !member.is_learner && !member.name.is_empty()) else {
        return Ok(());
    };
    let message = format!("the etcd voter {} has this machine's address, and its data is not here", voter.describe());
    Err(Failure::new(Reason::EtcdUnhealthy, message).hint(removal(view, pki, voter)))
}

/// Asks etcd before kubeadm has made any certificate, with ones that the CAs of this join sign for the moment.
pub(super) async fn check_before_join(root: &Root, job: &Job, found: &Found) -> Verdict {
    let configuration = &found.cluster.configuration;
    let data = Path::new(configuration.get_str("etcd.local.dataDir").unwrap_or("/var/lib/etcd")).join("member");
    let adds_a_member = (job.intent.action, job.intent.role) == (Action::Join, Role::ControlPlane)
        && configuration.get("etcd.external").is_none()
        && !root.at(manifest_path(Component::Etcd)).exists()
        && !root.follow(data).exists();
    let pki = Path::new(configuration.get_str("certificatesDir").unwrap_or(paths::PKI));
    let file = |name: String| {
        let uploaded = || {
            pki::decrypt(
                found.certificates["data"][name.replace('/', "-")].as_str()?,
                job.intent.certificate_key.as_ref()?,
            )
        };
        uploaded().or_else(|| fs::peek(&root.follow(pki.join(&name))))
    };
    let tls = |authority: &str| {
        let ca = file(format!("{authority}.crt"))?;
        let identity = Some(pki::passing_identity(&ca, &file(format!("{authority}.key"))?, "kubeadm-agent", ADMINS)?);
        Some(Tls { trust: Trust::Only(ca), identity })
    };
    let view = async {
        let server = format!("https://{}", found.client.as_ref().filter(|_| adds_a_member)?.authority());
        let endpoints =
            membership::endpoints(&Client::new(&server, &tls("ca")?, &job.config.proxies).ok()?).await.ok()?;
        View::take(root, &tls("etcd/ca")?, &endpoints).await.ok()
    };
    // Where it cannot tell, the watch beside kubeadm has the last word.
    view.await.map_or(Ok(()), |view| check_address_is_free(&view, pki)).map(|()| None)
}

/// Before we have a member, every voter must answer kubeadm. After, ours must reach them as a peer.
pub async fn check_members(view: &View, pki: &Path, is_member: bool) -> Result<()> {
    if let Some(learner) = view.others.iter().find(|member| member.is_learner && view.ours.is_none()) {
        let message = format!("another node's etcd learner, {}, holds the only place for one", learner.describe());
        return Err(Failure::new(Reason::EtcdLearnerBlocked, message).hint(removal(view, pki, learner)));
    }
    let probes = voters(view).map(|voter| async move {
        match is_member {
            true => check_port(voter, voter.peer_urls.first()).await,
            false => check_port(voter, voter.client_urls.first())
                .await
                .map_err(|failure| failure.hint(removal(view, pki, voter))),
        }
    });
    join_all(probes).await.into_iter().collect()
}

/// A new member exits at once unless one voter answers it as a peer.
pub async fn check_any_peer(view: &View) -> Result<()> {
    let probes = voters(view).flat_map(|voter| voter.peer_urls.iter().map(move |url| check_port(voter, Some(url))));
    let answers = join_all(probes).await;
    answers.into_iter().reduce(Result::or).unwrap_or(Ok(()))
}

fn voters(view: &View) -> impl Iterator<Item = &Member> {
    view.others.iter().filter(|member| !member.is_learner)
}

async fn check_port(member: &Member, url: Option<&String>) -> Result<()> {
    let tls = Tls { trust: Trust::Anyone, identity: None };
    let Some(url) = url else { return Ok(()) };
    let Ok(client) = Client::new(url, &tls, &Proxies::default()) else { return Ok(()) };
    client.tcp_probe(Duration::from_secs(2)).await.map(drop).map_err(|error| {
        Failure::new(Reason::EtcdUnhealthy, format!("etcd member {} cannot be reached at {url}: {error}", member.name))
    })
}

//! This node's place in a stacked etcd cluster. It only ever removes this node's own member.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::select_ok;

use super::pods::{Manifest, manifest_path};
use crate::base::address;
use crate::base::failure::{Failure, Reason, Result};
use crate::format::args::Component;
use crate::host::{Root, backups, fs, machine, paths, process};
use crate::net::etcd::{Etcd, Member};
use crate::net::http::{self, Client, Fault, Tls};
use crate::net::kube::Kubeconfig;
use crate::net::proxy::Proxies;
use crate::node::leftovers::Baseline;

const ETCD_PODS: &str =
    "/api/v1/namespaces/kube-system/pods?labelSelector=component%3Detcd,tier%3Dcontrol-plane&resourceVersion=0";
const CLIENT_URL: &str = "kubeadm.kubernetes.io/etcd.advertise-client-urls";

pub struct Membership<'a> {
    root: &'a Root,
    baseline: &'a Baseline,
    tls: Tls,
}

/// The cluster's members as one of the others sees them.
pub struct View {
    pub via: Etcd,
    pub ours: Option<Member>,
    pub others: Vec<Member>,
}

pub async fn endpoints_by_admin(root: &Root, proxies: &Proxies) -> Result<Vec<String>, http::Error> {
    let Some(admin) = Kubeconfig::load(root, paths::ADMIN_CONF) else { return Ok(Vec::new()) };
    endpoints(&admin.client(proxies)?).await
}

/// Where the cluster's members listen, by their pods.
pub async fn endpoints(admin: &Client) -> Result<Vec<String>, http::Error> {
    let pods = admin.get_json(ETCD_PODS).await?;
    let urls = pods["items"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|pod| pod["metadata"]["annotations"][CLIENT_URL].as_str());
    Ok(urls.map(str::to_owned).collect())
}

/// The local member, reached as the local API server reaches it.
pub fn local(root: &Root) -> Option<Result<Etcd, http::Error>> {
    let etcd = Manifest::read(root, Component::Etcd)?;
    let url = etcd.flag("advertise-client-urls")?.split(',').next()?;
    Some(client_tls(root)?.and_then(|tls| Etcd::new(url, &tls)))
}

pub fn client_tls(root: &Root) -> Option<Result<Tls, http::Error>> {
    let api = Manifest::read(root, Component::ApiServer)?;
    let [ca, certificate, key] =
        ["etcd-cafile", "etcd-certfile", "etcd-keyfile"].map(|flag| root.follow(api.flag(flag).unwrap_or_default()));
    Some(Tls::from_files(Some(&ca), &[&certificate, &key]))
}

/// The voters beside ours, by the local member's list. Nothing if that does not answer.
pub async fn other_voters(root: &Root) -> Option<Vec<Member>> {
    let (own_urls, addresses) = (own_peer_urls(root), machine::addresses());
    let mut members = local(root)?.ok()?.known_members().await.ok()?;
    members.retain(|member| !member.is_learner && !is_ours(member, own_urls.as_deref(), &addresses));
    Some(members)
}

/// Those of the members that do not answer, or have no leader.
pub async fn unhealthy<'a>(members: &'a [Member], tls: &Tls) -> Vec<&'a Member> {
    let probes = members.iter().map(|member| async move {
        let is_well =
            async { Etcd::new(member.client_urls.first()?, tls).ok()?.is_voter().await.ok() }.await == Some(true);
        (!is_well).then_some(member)
    });
    futures_util::future::join_all(probes).await.into_iter().flatten().collect()
}

/// Fails if a restart of our member could cost the quorum. One that is down already can cost nothing.
pub async fn check_other_voters(root: &Root) -> Result<()> {
    let (Some(others), Some(Ok(tls))) = (other_voters(root).await, client_tls(root)) else { return Ok(()) };
    let Some(down) = unhealthy(&others, &tls).await.pop() else { return Ok(()) };
    Err(Failure::new(
        Reason::EtcdUnhealthy,
        format!("the etcd voter {} is down, so ours is not restarted", down.describe()),
    )
    .hint("bring that node back, or remove its member if it is gone for good"))
}

pub async fn await_other_voters(root: &Root) {
    while check_other_voters(root).await.is_err() {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn own_peer_urls(root: &Root) -> Option<String> {
    Some(Manifest::read(root, Component::Etcd)?.flag("initial-advertise-peer-urls")?.to_owned())
}

pub async fn local_votes(root: &Root) -> bool {
    let Some(Ok(etcd)) = local(root) else { return false };
    etcd.is_voter().await.unwrap_or(false)
}

impl View {
    /// Asks other members only, since our own may have been removed without knowing it.
    pub async fn take(root: &Root, tls: &Tls, endpoints: &[String]) -> Result<Self, http::Error> {
        let own_urls = own_peer_urls(root);
        let addresses = machine::addresses();
        let peers = endpoints.iter().filter(|url| !is_at(url, &addresses)).map(|url| {
            Box::pin(async move {
                let etcd = Etcd::new(url, tls)?;
                let members = etcd
                    .members()
                    .await
                    .map_err(|error| http::Error { detail: format!("{url}: {}", error.detail), ..error })?;
                Ok((etcd, members))
            })
        });
        let peers: Vec<_> = peers.collect();
        if peers.is_empty() {
            return Err(http::Error::new(Fault::Local, "no other member is known"));
        }
        let ((via, members), _) = select_ok(peers).await?;
        let (ours, others): (Vec<_>, _) =
            members.into_iter().partition(|member| is_ours(member, own_urls.as_deref(), &addresses));
        Ok(Self { via, ours: ours.into_iter().next(), others })
    }
}

impl<'a> Membership<'a> {
    /// Nothing without stacked etcd, or before kubeadm has made the certificates, when there is no member either.
    pub fn new(root: &'a Root, baseline: &'a Baseline) -> Option<Self> {
        baseline.etcd_data.as_ref()?;
        let [ca, certificate, key] = ["etcd/ca.crt", "apiserver-etcd-client.crt", "apiserver-etcd-client.key"]
            .map(|name| root.follow(baseline.pki.join(name)));
        Some(Self { root, baseline, tls: Tls::from_files(Some(&ca), &[&certificate, &key]).ok()? })
    }

    pub fn has_manifest(&self) -> bool {
        let path = manifest_path(Component::Etcd);
        self.root.at(&path).exists() && !self.baseline.foreign.contains(&path)
    }

    /// The data of our own member, if it has started.
    pub fn data(&self) -> Option<PathBuf> {
        let directory = self.root.follow(self.baseline.etcd_data.as_ref()?.join("member"));
        (directory.exists() && !self.baseline.had_etcd_data).then_some(directory)
    }

    pub async fn view(&self, endpoints: &[String]) -> Result<View, http::Error> {
        View::take(self.root, &self.tls, endpoints).await
    }

    /// Takes our learner out of the cluster, if there is one, and clears the way for a new one. Its data is set
    /// aside, not deleted. Does nothing to a voter.
    pub async fn retire(&self, view: &View) -> Result<()> {
        match &view.ours {
            Some(member) if !member.is_learner => return Ok(()),
            Some(learner) => {
                tracing::info!("removing our own etcd learner {}", learner.hex_id());
                let failed =
                    |error| Failure::new(Reason::EtcdUnhealthy, format!("cannot remove our own etcd learner: {error}"));
                view.via.remove(learner).await.map_err(failed)?;
            }
            None => {}
        }
        if self.has_manifest() {
            backups::keep(self.root, &manifest_path(Component::Etcd))?;
            fs::remove(&self.root.at(manifest_path(Component::Etcd)))?;
        }
        let Some(data) = self.data() else { return Ok(()) };
        let stopped = async {
            while process::is_running(Component::Etcd.program()) {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        };
        let still_runs = |_| Failure::new(Reason::EtcdUnhealthy, "our etcd is no longer a member, but still runs");
        tokio::time::timeout(Duration::from_secs(45), stopped).await.map_err(still_runs)?;
        let aside = (1..)
            .map(|number| data.with_file_name(format!("removed-member-{number}")))
            .find(|path| !path.exists())
            .unwrap_or_default();
        tracing::info!("moving the data of our removed etcd member to {}", aside.display());
        fs::rename(&data, &aside)
    }
}

fn is_at(url: &str, addresses: &[IpAddr]) -> bool {
    address::ip_of_url(url).is_some_and(|ip| addresses.contains(&ip))
}

/// Our manifest says which member is ours. kubeadm adds the member before it writes that, so until then our
/// addresses do.
fn is_ours(member: &Member, own_urls: Option<&str>, addresses: &[IpAddr]) -> bool {
    member
        .peer_urls
        .iter()
        .any(|url| own_urls.is_some_and(|own| own.split(',').any(|own| own == url)) || is_at(url, addresses))
}

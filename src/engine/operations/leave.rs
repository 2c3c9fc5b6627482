//! `leave`: out of etcd, out of the cluster, and only then off the disk.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{decide, lease};
use crate::base::failure::{Failure, Reason, Result};
use crate::config::inputs::Config;
use crate::engine::context::{Context, Next};
use crate::engine::inbox;
use crate::engine::lifecycle::Lifecycle;
use crate::engine::output::{Exited, run_kubeadm};
use crate::engine::progress::Phase;
use crate::engine::state::{Milestone, NodeRecord, State};
use crate::files::Files;
use crate::format::args::Component;
use crate::host::systemd::{KUBELET, Systemd};
use crate::host::{Root, fs, machine, paths, store};
use crate::kubeadm::{CONTROL_PLANE_ROLE, Role};
use crate::net::http::{Client, Fault};
use crate::net::kube;
use crate::node::installed::Kubeadm;
use crate::node::leftovers::Baseline;
use crate::node::membership::{self, View};
use crate::node::pods::{Manifest, Survey, manifest_path};
use crate::node::{certificates, health, kubelet, kubelet_minor, runtime};

/// How long a load balancer may go on sending us to our own API server, which is gone.
const API_WITHIN: Duration = Duration::from_secs(30);

pub async fn round(cx: &Context<'_>, force: bool) -> Result<Next> {
    let (root, config) = (cx.root, super::start_deadline(cx));
    let request = cx.state().request.clone();
    let kubeadm = Kubeadm::find(root, &request).await?;
    // A clone's member and Node are the original's.
    let is_member = cx.lifecycle() != Lifecycle::Cloned;
    if !cx.has_reached(Milestone::MemberGone) {
        let (pki, etcd) = (certificates::directory(root), Manifest::read(root, Component::Etcd));
        let etcd_data = etcd.and_then(|pod| pod.flag("data-dir").map(PathBuf::from));
        cx.progress.publisher.note(|status| status.node.name = kubelet::node_name(root));
        // The manifests that tell this are about to go.
        cx.save(|state| state.node.leaving = Some(Baseline { pki, etcd_data, ..Baseline::default() }))?;
        let has_manifest = |component| root.at(manifest_path(component)).exists();
        let is_control_plane = matches!(cx.lifecycle(), Lifecycle::Joined(_, Role::ControlPlane))
            || [Component::ApiServer, Component::Etcd].into_iter().any(has_manifest);
        if is_member && is_control_plane {
            cx.progress.enter(Phase::RemoveMember);
            lease::holding(cx, &config.proxies, remove_member(cx, &config, force)).await?;
        }
        cx.reach(Milestone::MemberGone)?;
    }
    fs::remove(&root.at(paths::SENTINEL))?;
    cx.progress.publisher.own_node(false);
    if !cx.has_reached(Milestone::NodeGone) {
        stop_node(root).await?;
        if is_member && root.at(paths::KUBELET_CONF).exists() && !cx.has_reached(Milestone::IsLast) {
            delete_node(cx, &config).await;
        }
        cx.reach(Milestone::NodeGone)?;
    }
    let Baseline { pki, etcd_data, .. } = cx.record().leaving.unwrap_or_default();
    let mut words =
        ["reset", "--force", "--cleanup-tmp-dir", "--skip-phases=remove-etcd-member"].map(str::to_owned).to_vec();
    words.push(format!("--cert-dir={}", pki.display()));
    words.extend(kubelet::Settings::read(root).runtime_endpoint().map(|socket| format!("--cri-socket={socket}")));
    // Without it kubeadm does not wait for a cluster that no longer knows us.
    fs::remove(&root.at(paths::ADMIN_CONF))?;
    if let Exited::Killed(failure) | Exited::Failed(failure) =
        run_kubeadm(cx, &kubeadm.path, words, |phase, _| cx.progress.enter(phase)).await?
    {
        return Err(failure);
    }
    etcd_data.map_or(Ok(()), |directory| fs::remove_directory(&root.follow(directory.join("member"))))?;
    clean_up(cx).await.map(|()| Next::Done)
}

/// Ends well only once another member has confirmed that ours is gone.
async fn remove_member(cx: &Context<'_>, config: &Config, force: bool) -> Result<()> {
    let root = cx.root;
    let unhealthy =
        |message: String| Failure::new(Reason::EtcdUnhealthy, format!("{message}, so nothing has been removed"));
    let server = Manifest::read(root, Component::ApiServer).ok_or_else(|| {
        Failure::config("the manifest of kube-apiserver is missing or damaged, so the agent cannot find etcd")
            .hint("put it back; or remove this node's etcd member yourself, and run `kubeadm reset`")
    })?;
    if !root.at(manifest_path(Component::Etcd)).exists()
        && !decide::is_stacked(server.flag("etcd-servers").unwrap_or_default())
    {
        return leave_external_etcd(cx, config, force).await;
    }
    let tls = membership::client_tls(root)
        .and_then(Result::ok)
        .ok_or_else(|| unhealthy("etcd's client certificate cannot be read".into()))?;
    let others = membership::other_voters(root).await;
    if others.as_ref().is_some_and(Vec::is_empty) {
        return decide::check_leaving(0, 0, force).and_then(|()| cx.reach(Milestone::IsLast));
    }
    // Our own member stops once it is removed, so the others' addresses must outlast a crash.
    let mut endpoints: Vec<_> = others.into_iter().flatten().flat_map(|member| member.client_urls).collect();
    if endpoints.is_empty() {
        endpoints = membership::endpoints_by_admin(root, &config.proxies).await.unwrap_or_default();
        endpoints.extend(cx.record().etcd_endpoints);
    }
    cx.save(|state| state.node.etcd_endpoints = endpoints.clone())?;
    let view = async || {
        View::take(root, &tls, &endpoints)
            .await
            .map_err(|error| unhealthy(format!("no other etcd member answers ({error})")))
    };
    let View { via, ours, mut others } = view().await?;
    let Some(ours) = ours else { return Ok(()) };
    others.retain(|member| !member.is_learner);
    decide::check_leaving(others.len(), membership::unhealthy(&others, &tls).await.len(), force)?;
    tracing::info!("removing our own etcd member {}", ours.hex_id());
    via.remove(&ours).await.map_err(|error| unhealthy(format!("etcd does not remove our member ({error})")))?;
    // Our API server would go on taking requests that it cannot answer.
    stop_node(root).await?;
    match view().await?.ours {
        None => Ok(()),
        Some(_) => Err(unhealthy("etcd still lists our member".to_owned())),
    }
}

/// The Node goes within our turn, so that the next control plane to leave does not count on it.
async fn leave_external_etcd(cx: &Context<'_>, config: &Config, force: bool) -> Result<()> {
    let (root, path) = (cx.root, format!("/api/v1/nodes?labelSelector={CONTROL_PLANE_ROLE}"));
    let nodes = health::call_as_admin(root, &config.proxies, async |admin| kube::list(admin, &path).await).await;
    let nodes = if force { nodes.unwrap_or_default() } else { nodes.map_err(|obstacle| obstacle.failure)? };
    let is_alive = |node| kube::condition(node, "Ready").is_some_and(|ready| ready["status"] != "Unknown");
    let has_others = nodes.iter().any(|node| node["metadata"]["name"] != kubelet::node_name(root) && is_alive(node));
    decide::check_leaving(usize::from(has_others), 0, force)?;
    if !has_others {
        return cx.reach(Milestone::IsLast);
    }
    stop_node(root).await?;
    delete_node(cx, config).await;
    Ok(())
}

/// The kubelet goes first, or it would start the pods again, and register its Node again.
async fn stop_node(root: &Root) -> Result<()> {
    // Or its guard would start it later.
    kubelet_minor::release(root).await?;
    if let Some(systemd) = Systemd::of(root)
        && systemd.unit(KUBELET).await?.is_loaded
    {
        systemd.control(&["stop", KUBELET]).await?;
    }
    let pods = Survey::take(root).await;
    if let Ok(runtime) = runtime::of_kubelet(root).await {
        for container in Component::CONTROL_PLANE.into_iter().rev().filter_map(|component| pods.latest(component)) {
            let _ = runtime.stop(container, Duration::ZERO).await;
        }
    }
    Ok(())
}

/// A worker's own credentials may not, and the status then says what is left to do.
async fn delete_node(cx: &Context<'_>, config: &Config) {
    let (root, name, since) = (cx.root, kubelet::node_name(cx.root), Instant::now());
    let machine_id = machine::identity(root);
    let delete = async |client: &Client| {
        let is_ours = |node: &serde_json::Value| {
            node["status"]["nodeInfo"]["machineID"].as_str().is_some_and(|id| machine_id.starts_with(id))
        };
        match kube::node(client, &name).await?.filter(is_ours) {
            Some(node) => kube::delete(client, &kube::node_path(&name), &node["metadata"]["uid"]).await,
            None => Ok(()),
        }
    };
    let own = [paths::ADMIN_CONF, paths::KUBELET_CONF].into_iter().find_map(|path| kube::Kubeconfig::load(root, path));
    loop {
        match async { delete(&own.clone().unwrap_or_default().client(&config.proxies)?).await }.await {
            Ok(()) => return,
            Err(error)
                if since.elapsed() < API_WITHIN && !matches!(error.fault, Fault::Status(401 | 403) | Fault::Local) =>
            {
                sleep(Duration::from_secs(1)).await;
            }
            Err(_) => {
                return cx
                    .progress
                    .warn(&format!("this machine may not delete its Node; run `kubectl delete node {name}`"));
            }
        }
    }
}

/// The state goes last, so a crash leaves all of it to be done again.
async fn clean_up(cx: &Context<'_>) -> Result<()> {
    let root = cx.root;
    let mut files = Files::lock(root).await?;
    files.forget_node().await?;
    files.own_secrets().iter().try_for_each(|path| fs::remove(&root.at(path)))?;
    crate::config::credentials::save(root, &Default::default())?;
    let stays = |path: &Path| {
        path.extension().is_some_and(|ending| ending == "lock")
            || ["shim", store::STATE, store::INBOX].iter().any(|name| path.ends_with(name))
    };
    for path in fs::list(&root.follow(paths::STATE_DIR))?.into_iter().filter(|path| !stays(path)) {
        if path.is_dir() { fs::remove_directory(&path) } else { fs::remove(&path) }?;
    }
    fs::sync_everything(root).await;
    let mut status = cx.progress.publisher.snapshot();
    (status.conditions, status.certificates) = Default::default();
    status.succeed(&format!("{} has left its cluster", status.node.name));
    let request = crate::config::request::Request {
        id: status.run_id.clone(),
        machine: machine::identity(root),
        is_scrubbed: true,
        ..Default::default()
    };
    let mut state =
        State { request, node: NodeRecord { was_reset: true, ..NodeRecord::default() }, ..State::default() };
    state.finish(status.clone());
    // Without a trace, a request that is baked into the image would join the machine again at its next boot.
    if inbox::baked(root).is_some() {
        store::save(root, store::STATE, &state)
    } else {
        fs::remove(&root.state(store::STATE))
    }?;
    cx.replace_state(state);
    cx.progress.publisher.update(|shown| *shown = status);
    Ok(())
}

//! Brings a machine in line with its layers as they are now, outside a join.

use std::collections::BTreeSet;

use serde_json::json;

use super::state::{Joined, State};
use crate::base::failure::{Failure, Result};
use crate::config::credentials;
use crate::config::inputs::{self, Config};
use crate::config::request::{Input, LastInputs, Request};
use crate::files::{Files, Plan, Stage, read_kubelet_env, static_pods};
use crate::format::args::Component;
use crate::format::layers::{Findings, Severity};
use crate::host::{Root, fs, machine, paths, store};
use crate::kubeadm::{Action, Cluster, PATCHES_DIR, Rendered, Role, Version};
use crate::net::kube;
use crate::node::facts::Facts;
use crate::node::installed::Kubeadm;
use crate::node::labels::{self, Changes, Registration};
use crate::node::pods::Manifest;
use crate::node::{health, kubelet, membership, patches};

/// The layers as they are now, on top of the request that the node joined with.
pub struct Wanted {
    pub(super) request: Request,
    pub(super) config: Config,
    pub(super) joined: Option<(Joined, Role)>,
    pub(super) version: Version,
    /// The `--layer` files.
    pub named: Vec<Input>,
    /// A line for each input that counts as last applied, or no longer counts.
    pub passed_over: Vec<String>,
}

pub struct Planned {
    pub plan: Plan,
    /// Settings that differ from those the node joined with, and that cannot change in place.
    pub out_of_reach: Vec<String>,
    /// To the Node's labels and taints.
    pub node: Changes,
    /// What this machine has no right to do.
    pub for_an_administrator: Option<String>,
    registration: Option<[Registration; 2]>,
    added_names: Option<BTreeSet<(String, String)>>,
}

impl Planned {
    pub fn restarts_control_plane(&self) -> bool {
        static_pods::has_control_plane(&self.plan.restarts())
    }
}

/// A join that has not succeeded yet counts as it was asked for, and one that has as it was last applied.
fn request_to_apply(state: Option<&State>, last: &LastInputs, machine: &str) -> Option<Request> {
    let is_open =
        |state: &State| state.request.machine == machine && state.node.joined.is_none() && !state.node.is_clone;
    match (state, &last.request) {
        (Some(state), _) if is_open(state) => Some(state.request.clone()),
        (_, Some(request)) => Some(request.clone()),
        (Some(state), None) => {
            let mut request = state.request.clone();
            request.inputs().for_each(|input| input.is_outdated = state.node.joined == Some(Joined::ByAgent));
            Some(request)
        }
        (None, None) => None,
    }
}

impl Wanted {
    /// `named` gives the `--layer` files, if any.
    pub async fn read(
        root: &Root,
        files: &Files<'_>,
        named: impl AsyncFnOnce(&Request) -> Result<Vec<Input>>,
    ) -> Result<Self> {
        let mut last = files.last_inputs().clone();
        let state = store::load::<State>(root, store::STATE)?;
        let mut request = request_to_apply(state.as_ref(), &last, &machine::identity(root))
            .unwrap_or_else(|| inputs::new_request(root, Action::Join));
        let node = state.map(|state| state.node).unwrap_or_default();
        let by = node.joined.or(node.baseline.is_none().then_some(Joined::Adopted));
        let joined = by
            .filter(|_| root.at(paths::KUBELET_CONF).exists())
            .map(|by| (by, Facts::observe(root, paths::PKI.as_ref()).role));

        let directory = request.directory.clone();
        let mut passed_over = inputs::refresh(root, &directory, request.inputs());
        let named = named(&request).await?;
        if named.is_empty() {
            passed_over.extend(inputs::refresh(root, &directory, &mut last.layers));
        } else {
            let dropped = last.layers.iter().filter(|old| named.iter().all(|new| new.location != old.location));
            let dropped = dropped.filter(|old| old.text.as_ref().is_some_and(|text| !text.is_empty()));
            passed_over.extend(dropped.map(|old| {
                format!("warning: what {} has set is undone, since --layer no longer names it", old.location)
            }));
            (last.layers, last.layers_follow_join) = (named.clone(), joined.is_some());
        }
        inputs::fetch_all(root, &mut request).await?;
        let version =
            if joined.is_some() { Kubeadm::version_or_newest(root, &request).await } else { Version::NEWEST_KNOWN };
        let mut config = Config::with_last(root, &request, last);
        read_kubelet_env(root, &mut config);
        let server = Manifest::read(root, Component::ApiServer).filter(|_| joined.is_some());
        config.advertised = server.and_then(|pod| pod.flag("advertise-address").map(str::to_owned));
        Ok(Self { config, request, joined, version, named, passed_over })
    }

    pub fn has_joined(&self) -> bool {
        self.joined.is_some()
    }

    fn render(&self, cluster: Option<&Cluster>) -> (Rendered, Findings) {
        self.config.render(self.version, Some(self.request.action), cluster)
    }

    /// Gives no plan if the findings hold an error.
    pub async fn plan(&self, root: &Root, files: &Files<'_>) -> Result<(Findings, Option<Planned>)> {
        self.config.faults.first().map_or(Ok(()), |fault| Err(fault.clone()))?;
        let mut findings = self.config.findings.clone();
        let specs = files.specs(&self.config, &mut findings);
        let mut rendered = None;
        if self.joined.is_some() && self.config.layers.is_whole {
            // A kubelet config that does not parse is reported with its own file, and holds up no other.
            let kubelet = files.kubelet_base().unwrap_or_default();
            let (result, more) = self.render(Some(&Cluster { kubelet, configuration: files.configuration_beneath() }));
            more.iter()
                .filter(|finding| finding.severity > Severity::Warning)
                .for_each(|finding| findings.add(finding.severity, &finding.origin, &finding.message));
            rendered = Some(result);
        }
        if findings.check().is_err() {
            return Ok((findings, None));
        }
        let stage = match (&rendered, self.joined) {
            (Some(rendered), Some((Joined::ByAgent, _))) => Stage::Joined(rendered),
            (Some(rendered), _) => Stage::Adopted(rendered),
            (None, _) if root.is_real() => Stage::BeforeJoin,
            (None, _) => Stage::Image,
        };
        let mut plan = files.plan_for(specs, &self.config, stage)?;
        let (mut node, mut registration, mut out_of_reach, mut added_names) = Default::default();
        if let Some(rendered) = &rendered {
            files.plan_certificates(&mut plan, Some(rendered), |_| false, None)?;
            (out_of_reach, added_names) = (files.out_of_reach(rendered), Some(files.added_names(rendered)));
            let [last, wanted] = registrations(root, files, &plan);
            let holds_labels = rendered.flag(Component::Kubelet, "node-labels").is_some();
            if holds_labels || last != wanted {
                // Without the API, the Node is taken to be as it was last left.
                let assumed = json!({"metadata": {"labels": last.labels}, "spec": {"taints": Vec::from_iter(last.taints.iter().map(|text| labels::taint(text)))}});
                let held = kubelet::call_api(root, &self.config.proxies, kube::node).await.ok().flatten();
                node = Changes::new(&held.unwrap_or(assumed), &last, &wanted, holds_labels);
            }
            registration = Some([last, wanted]);
        }
        let for_an_administrator = (Changes::has_taints(&node) && !root.at(paths::ADMIN_CONF).exists())
            .then(|| format!("kubectl taint node {} --overwrite {}", kubelet::node_name(root), node.taint_words()));
        Ok((findings, Some(Planned { plan, out_of_reach, node, for_an_administrator, registration, added_names })))
    }

    pub(super) async fn checked_plan(&self, root: &Root, files: &Files<'_>) -> Result<Planned> {
        let (findings, planned) = self.plan(root, files).await?;
        findings.check()?;
        planned.ok_or_else(|| Failure::config("the layers have a fault"))
    }

    /// Gives the units and pods that it restarted.
    pub async fn apply(&self, root: &Root, files: &mut Files<'_>, planned: &Planned) -> Result<Vec<String>> {
        let etcd = static_pods::name_of(Component::Etcd);
        if planned.plan.restarts().contains(&etcd) {
            membership::check_other_voters(root).await?;
        }
        // The files that tell what the Node was given are about to change.
        if let Some([last, _]) = planned.registration.as_ref().filter(|[last, wanted]| last != wanted) {
            files.set_registration(last.clone())?;
        }
        let restarted = files.apply(&planned.plan).await?;
        planned.added_names.clone().map_or(Ok(()), |names| files.set_added_names(names))?;
        if self.joined.is_some() {
            credentials::save(root, &self.config.report_urls)?;
        }
        if let Err(failure) = self.refresh_patches(root, files).await {
            tracing::warn!("warning: {PATCHES_DIR} was not brought up to date: {}", failure.message);
        }
        self.update_node(root, files, planned).await.map(|()| restarted)
    }

    async fn update_node(&self, root: &Root, files: &mut Files<'_>, planned: &Planned) -> Result<()> {
        let (Some([last, wanted]), proxies) = (&planned.registration, &self.config.proxies) else { return Ok(()) };
        if !planned.node.labels.is_empty() {
            let patch = json!({"metadata": {"labels": planned.node.labels}});
            let label =
                async |client: &_, name: &_| kube::if_found(kube::patch(client, &kube::node_path(name), &patch).await);
            kubelet::call_api(root, proxies, label).await?;
        }
        if planned.node.has_taints() && planned.for_an_administrator.is_none() {
            let name = kubelet::node_name(root);
            let taint = async |admin: &_| match kube::node(admin, &name).await? {
                Some(node) => kube::patch(admin, &kube::node_path(&name), &planned.node.taint_patch(&node)).await,
                None => Ok(()),
            };
            // The Node may change between the read and the patch.
            if health::call_as_admin(root, proxies, taint).await.is_err() {
                health::call_as_admin(root, proxies, taint).await.map_err(|obstacle| obstacle.failure)?;
            }
        }
        let taints = if planned.for_an_administrator.is_some() { &last.taints } else { &wanted.taints };
        if last == wanted {
            Ok(())
        } else {
            files.set_registration(Registration { labels: wanted.labels.clone(), taints: taints.clone() })
        }
    }

    /// Keeps the patches for `kubeadm upgrade` in step with the layers, or it would undo what `apply` has done.
    async fn refresh_patches(&self, root: &Root, files: &Files<'_>) -> Result<()> {
        let Some((_, role)) = self.joined else { return Ok(()) };
        let mut cluster = Cluster { kubelet: files.kubelet_base()?, ..Cluster::default() };
        if role == Role::ControlPlane && self.request.action == Action::Join {
            let read = async |client: &_, _: &_| kube::cluster_configuration(client).await;
            cluster.configuration = kubelet::call_api(root, &self.config.proxies, read).await?;
        }
        patches::write(root, &self.render(Some(&cluster)).0.patches)
    }
}

/// What the Node was last given, and what the kubelet would register with after the plan.
fn registrations(root: &Root, files: &Files, plan: &Plan) -> [Registration; 2] {
    let of = |plan: &Plan| {
        let texts = [paths::KUBELET_FLAGS].into_iter().chain(paths::KUBELET_DEFAULTS).map(|path| {
            let planned = plan.changes.iter().find(|change| change.path == *path && change.writes());
            planned.map_or_else(|| fs::peek(&root.follow(path)), |change| change.text_after().map(str::to_owned))
        });
        Registration::of(Vec::from_iter(texts.flatten()).iter().map(String::as_str))
    };
    [files.registration().cloned().unwrap_or_else(|| of(&Plan::default())), of(plan)]
}

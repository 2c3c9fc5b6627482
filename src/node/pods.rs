//! The static pods, seen through their manifests, their containers and their logs, which needs no API server.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::{kubelet, runtime};
use crate::base::failure::{Failure, Reason};
use crate::base::{address, logs};
use crate::format::args::Component;
use crate::format::yaml::{self, Node};
use crate::host::{Root, fs, machine, paths};
use crate::net::cri::Container;

/// A pod that has no container by then is worth a look into the kubelet's log.
const USUAL_START: Duration = Duration::from_secs(3);
/// A container that has run this long after a crash has recovered.
const PROVEN: Duration = Duration::from_secs(20);

/// The flags whose files a component watches, or reads for each connection.
const RELOADED: [&str; 10] = [
    "authentication-config",
    "authorization-config",
    "cert-file",
    "client-ca-file",
    "key-file",
    "peer-cert-file",
    "peer-key-file",
    "requestheader-client-ca-file",
    "tls-cert-file",
    "tls-private-key-file",
];

/// Every static pod, by the path of its manifest.
pub fn manifests(root: &Root) -> Vec<(PathBuf, Manifest)> {
    let names = fs::list_deep(&root.at(paths::MANIFESTS)).unwrap_or_default().into_iter();
    let paths = names
        .filter(|name| !name.to_string_lossy().starts_with('.'))
        .map(|name| Path::new(paths::MANIFESTS).join(name));
    paths.filter_map(|path| Some((path.clone(), Manifest::parse(&fs::peek(&root.follow(&path))?)?))).collect()
}

pub fn manifest_path(component: Component) -> PathBuf {
    format!("{}/{component}.yaml", paths::MANIFESTS).into()
}

pub struct Manifest(Node);

impl Manifest {
    pub fn read(root: &Root, component: Component) -> Option<Self> {
        Self::parse(&fs::peek(&root.at(manifest_path(component)))?)
    }

    pub fn parse(text: &str) -> Option<Self> {
        yaml::parse("", text).ok()?.into_iter().next().filter(|pod| !pod.items("spec.containers").is_empty()).map(Self)
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags().filter(|(flag, _)| *flag == name).map(|(_, value)| value).last()
    }

    pub fn name(&self) -> &str {
        self.0.get_str("metadata.name").unwrap_or_default()
    }

    pub fn containers(&self) -> &[Node] {
        self.0.items("spec.containers")
    }

    pub fn image(&self) -> &str {
        self.containers()[0].get_str("image").unwrap_or_default()
    }

    /// Each `--name=value` of the first container.
    pub fn flags(&self) -> impl Iterator<Item = (&str, &str)> {
        self.containers()[0]
            .items("command")
            .iter()
            .filter_map(|word| word.as_str()?.strip_prefix("--")?.split_once('='))
    }

    /// Whether the component has to be restarted to see a change to this file of the host.
    pub fn reads_only_at_start(&self, file: &Path) -> bool {
        let host_path = |mount: &Node| {
            let volume =
                self.0.items("spec.volumes").iter().find(|volume| volume.get_str("name") == mount.get_str("name"))?;
            volume.get_str("hostPath.path")
        };
        self.containers()[0].items("volumeMounts").iter().any(|mount| {
            let Some(rest) = host_path(mount).and_then(|path| file.strip_prefix(path).ok()) else { return false };
            let inside = Path::new(mount.get_str("mountPath").unwrap_or_default()).join(rest);
            let reloads = |name: &str| {
                RELOADED.contains(&name)
                    || (name == "encryption-provider-config"
                        && self.flag("encryption-provider-config-automatic-reload") == Some("true"))
            };
            // A mount of the file itself stays on the file that was replaced.
            rest.as_os_str().is_empty()
                || self.flags().any(|(name, value)| Path::new(value) == inside && !reloads(name))
        })
    }

    pub fn liveness_url(&self) -> Option<String> {
        let container = self.0.items("spec.containers").first()?;
        let probe = container.get("livenessProbe.httpGet")?;
        let port = probe.get_str("port")?;
        let named = container.items("ports").iter().find(|named| named.get_str("name") == Some(port));
        let port = named.and_then(|named| named.get_str("containerPort")).unwrap_or(port);
        // Without a host the component listens on every address.
        let host = probe.get_str("host").unwrap_or("127.0.0.1");
        let host = address::ip(host).map_or(host.to_owned(), address::host);
        let scheme = probe.get_str("scheme").unwrap_or("HTTP").to_lowercase();
        Some(format!("{scheme}://{host}:{port}{}", probe.get_str("path").unwrap_or("/")))
    }

    /// An API server's own address and port.
    pub fn endpoint(&self) -> Option<&str> {
        let annotations = self.0.get("metadata.annotations")?.as_map()?;
        annotations.get("kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint")?.as_str()
    }
}

/// The address that the API server's manifest was written for, if this machine no longer has it.
pub fn lost_address(root: &Root) -> Option<IpAddr> {
    let advertised = address::ip(Manifest::read(root, Component::ApiServer)?.flag("advertise-address")?)?;
    (!machine::addresses().contains(&advertised)).then_some(advertised)
}

/// The logs of a component's containers, oldest first, each with the time of its last line.
pub fn logs(root: &Root, component: Component) -> Vec<(SystemTime, PathBuf)> {
    let list = |directory: PathBuf| fs::list(&directory).unwrap_or_default();
    let pods = list(root.at(paths::POD_LOGS)).into_iter();
    let pods = pods.filter(|pod| {
        pod.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&format!("kube-system_{component}-")))
    });
    let files = pods.flat_map(|pod| list(pod.join(component.program())));
    let mut logs: Vec<_> = files.filter_map(|file| Some((file.metadata().ok()?.modified().ok()?, file))).collect();
    logs.sort();
    logs
}

/// Neither the kubelet nor the agent then holds a component's past crashes against its next start.
pub async fn remove_exited(root: &Root, component: Component) {
    let Ok(runtime) = runtime::of_kubelet(root).await else { return };
    let survey = Survey::take(root).await;
    for start in survey.starts(component.program(), component.program()).into_iter().filter(|start| start.has_exited())
    {
        let _ = runtime.remove_container(start).await;
    }
}

/// The node's containers at one moment.
pub struct Survey<'a> {
    root: &'a Root,
    /// Oldest first. Nothing if the runtime does not answer.
    containers: Option<Vec<Container>>,
}

impl<'a> Survey<'a> {
    pub async fn take(root: &'a Root) -> Self {
        let mut containers = async { runtime::of_kubelet(root).await.ok()?.containers().await.ok() }.await;
        containers.iter_mut().for_each(|containers| containers.sort_by_key(Container::created));
        Self { root, containers }
    }

    /// The starts of one of a static pod's containers. The kubelet adds the node's name to the pod's.
    pub fn starts(&self, pod: &str, container: &str) -> Vec<&Container> {
        let is_it =
            |other: &&Container| other.metadata.name == container && other.pod("name").starts_with(&format!("{pod}-"));
        self.containers.iter().flatten().filter(is_it).collect()
    }

    pub fn latest(&self, component: Component) -> Option<&Container> {
        self.starts(component.program(), component.program()).pop()
    }

    /// Whether any of its components is running.
    pub fn has_control_plane(&self) -> bool {
        let starts = Component::CONTROL_PLANE.map(|component| self.starts(component.program(), component.program()));
        starts.iter().flatten().any(|start| start.is_running())
    }

    pub fn has_just_restarted(&self, component: Component) -> bool {
        let is_young = |container: &Container| container.created().elapsed().is_ok_and(|age| age < PROVEN);
        self.latest(component).is_some_and(|latest| latest.metadata.attempt > 0 && is_young(latest))
    }

    /// Why a container is down, if it has been started twice since `since` and is not running now.
    fn last_words(&self, pod: &str, container: &str, since: SystemTime) -> Option<String> {
        let mut starts = self.starts(pod, container);
        starts.retain(|start| start.created() >= since);
        let latest = starts.last().filter(|latest| latest.has_exited())?;
        let directory = ["namespace", "name", "uid"].map(|field| latest.pod(field)).join("_");
        let log = |attempt| self.root.at(format!("{}/{directory}/{container}/{attempt}.log", paths::POD_LOGS));
        // The kubelet soon removes the start before, and its log with it.
        let before = log(latest.metadata.attempt.checked_sub(1)?).metadata().and_then(|file| file.modified());
        if before.is_ok_and(|ended| ended < since) {
            return None;
        }
        let log = fs::tail(&log(latest.metadata.attempt), 64 << 10).unwrap_or_default();
        // The runtime puts a time, a stream and a tag in front of each line.
        Some(logs::last_error(
            &log.lines().filter_map(|line| line.splitn(4, ' ').nth(3)).collect::<Vec<_>>().join("\n"),
        ))
    }

    pub fn crash_loop(&self, component: Component, since: SystemTime) -> Option<String> {
        self.last_words(component.program(), component.program(), since)
    }

    /// Why the pod of a manifest keeps exiting or cannot start.
    pub async fn fault(&self, path: &Path, since: SystemTime) -> Option<String> {
        let path = self.root.at(path);
        let Manifest(pod) = Manifest::parse(&fs::peek(&path)?)?;
        let name = pod.get_str("metadata.name")?;
        let containers: Vec<_> = pod.items("spec.containers").iter().filter_map(|item| item.get_str("name")).collect();
        if let Some(words) = containers.iter().find_map(|container| self.last_words(name, container, since)) {
            return Some(format!("{name} keeps exiting: {words}"));
        }
        let written = path.metadata().ok()?.modified().ok()?;
        let has_started = |container: &&str| {
            self.starts(name, container).iter().any(|start| start.is_running() || start.created() >= written.max(since))
        };
        if self.containers.is_none() || containers.iter().all(has_started) || written.elapsed().ok()? < USUAL_START {
            return None;
        }
        let is_about_it = |line: &str| {
            let is_fault = ["Error syncing pod", "MountVolume"].iter().any(|words| line.contains(words));
            is_fault
                && line.contains(&format!("{name}-"))
                && !line.contains("BackOff")
                && !line.contains("network is not ready")
        };
        kubelet::logged_error(self.root, is_about_it).await.map(|error| format!("{name} cannot start: {error}"))
    }

    pub async fn first_fault(&self, components: &[Component], since: SystemTime) -> Option<Failure> {
        for &component in components {
            if let Some(fault) = self.fault(&manifest_path(component), since).await {
                let reason =
                    if component == Component::Etcd { Reason::EtcdUnhealthy } else { Reason::ControlPlaneUnhealthy };
                let hint =
                    format!("correct the arguments or patches of {component}; its log is in {}", paths::POD_LOGS);
                return Some(Failure::new(reason, fault).hint(hint));
            }
        }
        None
    }

    /// Of a static pod that is not kubeadm's, such as one that holds a virtual IP.
    pub async fn fault_of_others(&self, since: SystemTime) -> Option<Failure> {
        for (path, _) in manifests(self.root) {
            if !Component::CONTROL_PLANE.map(manifest_path).contains(&path)
                && let Some(fault) = self.fault(&path, since).await
            {
                let failure = Failure::new(Reason::ControlPlaneUnhealthy, format!("the static pod {fault}"));
                return Some(failure.hint(format!("correct {}", path.display())));
            }
        }
        None
    }
}

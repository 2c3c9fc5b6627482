//! A request with its config read, rendered and checked for the kubeadm at hand.

use std::path::{Path, PathBuf};

use tokio::sync::OnceCell;

use crate::base::failure::{Failure, Reason, Result};
use crate::base::secret::{Location, Secret};
use crate::config::inputs::{self, Config};
use crate::config::request::{Input, Request};
use crate::files::{Files, read_kubelet_env};
use crate::format::layers::{Findings, Severity};
use crate::format::yaml::{Node, Origin, emit_all};
use crate::host::systemd::{KUBELET, Systemd};
use crate::host::{Root, fs, machine, store};
use crate::kubeadm::{Action, Cluster, Discovery, Intent, PATCHES_DIR, Rendered, Role, Version};
use crate::net::kube::Kubeconfig;
use crate::net::obstacle::Obstacle;
use crate::net::pki;
use crate::node::binaries::{self, Staged};
use crate::node::installed::Kubeadm;
use crate::node::kubelet_unit::KubeletUnit;
use crate::node::patches;

pub struct Job {
    pub request: Request,
    pub config: Config,
    pub kubeadm: Kubeadm,
    /// What `kubernetes.version` installs, once that is known.
    pub release: Option<String>,
    /// Without the cluster's configuration.
    pub rendered: Rendered,
    pub intent: Intent,
    pub findings: Findings,
    unit: OnceCell<KubeletUnit>,
    /// kubeadm has systemd read changed unit files before it starts the kubelet. A run may too, and `doctor` may not.
    pub may_reload_systemd: bool,
}

impl Job {
    /// Fetches what is at URLs, with one try each.
    pub async fn of(root: &Root, mut request: Request) -> Result<Self> {
        inputs::fetch_all(root, &mut request).await?;
        let config = Config::read(root, &request);
        Self::new(root, request, config).await
    }

    /// Changes nothing on the node.
    pub async fn new(root: &Root, request: Request, config: Config) -> Result<Self> {
        Self::for_release(root, request, config, None).await
    }

    /// `learnt` is the cluster's release, for `kubernetes.version: cluster`.
    pub async fn for_release(
        root: &Root,
        mut request: Request,
        mut config: Config,
        learnt: Option<String>,
    ) -> Result<Self> {
        config.check()?;
        read_kubelet_env(root, &mut config);
        let wanted = &config.agent.kubernetes;
        let release = wanted.release().or(learnt.filter(|_| wanted.follows_cluster()));
        let kubeadm = if wanted.version.is_some() {
            // kubeadm looks for the kubelet on PATH.
            let path = request.environment.entry("PATH".to_owned()).or_insert("/usr/sbin:/sbin".to_owned());
            *path = format!("{path}:{}", binaries::PLACES.join(":"));
            Kubeadm::planned(root, &request, release.as_deref()).await
        } else {
            Kubeadm::find(root, &request).await?
        };
        let (rendered, mut findings) = config.render(kubeadm.version, Some(request.action), None);
        Files::read(root)?.specs(&config, &mut findings);
        if kubeadm.version < Version::OLDEST {
            let origin = Origin::named(&kubeadm.path.to_string_lossy());
            findings.add(
                Severity::Warning,
                &origin,
                format!("kubeadm {} is older than any that the agent was tried with", kubeadm.version),
            );
        }
        findings.check()?;
        let intent = Intent::of(&rendered, &request.passed, &machine::hostname());
        Ok(Self {
            request,
            config,
            kubeadm,
            release,
            rendered,
            intent,
            findings,
            unit: OnceCell::new(),
            may_reload_systemd: false,
        })
    }

    pub fn installs_binaries(&self) -> bool {
        self.config.agent.kubernetes.version.is_some()
    }

    /// Whether only the cluster can say which release to install.
    pub fn lacks_release(&self) -> bool {
        self.installs_binaries() && self.release.is_none()
    }

    /// The programs to install. A node works without kubectl, so what keeps that out is only a warning.
    pub async fn programs(&self, root: &Root, release: &str) -> (Vec<&'static str>, Option<String>) {
        let needed = vec!["kubeadm", "kubelet"];
        if self.intent.role == Role::Worker {
            return (needed, None);
        }
        if !self.config.agent.kubernetes.can_verify("kubectl") {
            return (needed, Some("kubectl is not installed, since kubernetes.sha256 has no pin for it".to_owned()));
        }
        match Staged::survey(root, release, &["kubectl"]).await {
            Ok(_) => ([needed, vec!["kubectl"]].concat(), None),
            Err(failure) => (needed, Some(failure.message)),
        }
    }

    pub fn render_for(&self, cluster: &Cluster) -> Result<Rendered> {
        let (rendered, findings) = self.config.render(self.kubeadm.version, Some(self.request.action), Some(cluster));
        findings.check().map(|()| rendered)
    }

    /// Writes the config and its patches into the state directory of `output`, and gives the config's path.
    ///
    /// With `own_kubeconfig`, kubeadm finds the cluster through that and needs no token.
    pub fn write_config(
        &self,
        root: &Root,
        output: &Root,
        mut rendered: Rendered,
        own_kubeconfig: Option<&str>,
    ) -> Result<PathBuf> {
        let has_patches = !rendered.patches.is_empty();
        // They are kept even where kubeadm reads the user's own, since an upgrade needs them again.
        patches::copy_users(output, self.user_patches().map(|directory| root.follow(directory)).as_deref())?;
        patches::write(output, &rendered.patches)?;
        if let Some(main) = rendered.main_mut() {
            let text = |path: PathBuf| Node::text(path.to_string_lossy(), &Origin::named("kubeadm-agent"));
            if has_patches {
                main.set("patches.directory", text(output.at(PATCHES_DIR)));
            }
            if let Some(path) = own_kubeconfig {
                main.take("discovery.bootstrapToken");
                main.take("discovery.tlsBootstrapToken");
                main.set("discovery.file.kubeConfigPath", text(root.at(path)));
            }
        }
        let directory = output.state(store::SCRATCH);
        fs::make_directory(&directory, 0o700)?;
        let path = directory.join("kubeadm.yaml");
        fs::write(&path, rendered.text(), fs::Access::PRIVATE).map(|()| path)
    }

    /// The arguments that go with a rendered config. No secret is among them.
    pub fn arguments(&self, config: &Path, skipped_phases: &[String], excused_checks: &[String]) -> Vec<String> {
        let passed = &self.request.passed;
        let list = |flag: &str, items: &[String]| (!items.is_empty()).then(|| format!("--{flag}={}", items.join(",")));
        let command = if self.request.action == Action::Join { "join" } else { "init" };
        let ours = [
            passed.node_name.as_ref().map(|name| format!("--node-name={name}")),
            list("skip-phases", skipped_phases),
            list("ignore-preflight-errors", &[&passed.ignored_checks[..], excused_checks].concat()),
        ];
        [command, "--config", &config.to_string_lossy()]
            .map(str::to_owned)
            .into_iter()
            .chain(ours.into_iter().flatten())
            .chain(passed.other.clone())
            .collect()
    }

    /// A path in the config, which kubeadm would read from the caller's directory.
    fn path(&self, path: &str) -> PathBuf {
        self.request.directory.join(path)
    }

    pub fn user_patches(&self) -> Option<PathBuf> {
        let main = self.rendered.document(crate::kubeadm::main_kind(self.request.action));
        let named = if self.rendered.patches.is_empty() {
            main?.get_str("patches.directory")
        } else {
            self.rendered.user_patches.as_deref()
        };
        named.map(|directory| self.path(directory))
    }

    /// Differs if a corrected config would start the kubelet differently.
    pub fn kubelet_settings_digest(&self) -> String {
        let main = self.rendered.document(crate::kubeadm::main_kind(self.request.action));
        let registration = main.and_then(|main| main.get("nodeRegistration"));
        pki::sha256(emit_all(registration.into_iter().chain(&self.rendered.kubelet_patches)).as_bytes())
    }

    /// Differs if an init's certificates and kubeconfigs could need other names or addresses.
    pub fn cert_inputs_digest(&self) -> String {
        let fields = [
            "nodeRegistration.name",
            "localAPIEndpoint",
            "controlPlaneEndpoint",
            "networking",
            "apiServer.certSANs",
            "etcd.local",
        ];
        let values =
            self.rendered.documents.iter().flat_map(|document| fields.iter().filter_map(|field| document.get(field)));
        pki::sha256(format!("{}{}", emit_all(values), self.intent.node_name).as_bytes())
    }

    /// The layers in conf.d and the files that the config names. Whoever wrote them may not have synced them.
    pub fn named_files(&self, root: &Root) -> Vec<PathBuf> {
        let patches = self.user_patches().into_iter().flat_map(|directory| {
            fs::list_deep(&root.follow(&directory))
                .unwrap_or_default()
                .into_iter()
                .map(move |name| directory.join(name))
        });
        let discovery = match &self.intent.discovery {
            Discovery::File(path) if !path.contains("://") => Some(self.path(path)),
            _ => None,
        };
        patches.chain(discovery).chain(self.config.named_files()).collect()
    }

    /// Whether the token file now holds another token than the one this job was rendered with.
    pub fn token_has_changed(&self) -> bool {
        self.config.token().is_ok_and(|token| {
            token.is_some() && token.as_deref() != self.intent.tls_token.as_ref().map(Secret::expose)
        })
    }

    /// The kubeconfig of file discovery. It may be one that only kubeadm can fetch or read.
    pub async fn discovery_file(&self, root: &Root, location: &str) -> Result<Option<Kubeconfig>, Obstacle> {
        match self.read_discovery_file(root, location).await {
            Err(_) if location.contains("://") => Ok(None),
            other => other,
        }
    }

    pub async fn read_discovery_file(&self, root: &Root, location: &str) -> Result<Option<Kubeconfig>, Obstacle> {
        if location.contains("://") {
            let input = Input::awaited(Location::new(location));
            let text = inputs::fetch(&input, &Default::default(), &self.config.proxies).await?;
            return Ok(Kubeconfig::parse(&text, |_| None));
        }
        let path = self.path(location);
        if !root.follow(&path).exists() {
            let message = format!("the discovery file {location} is not there yet");
            return Err(Failure::new(Reason::ConfigUnavailable, message).into());
        }
        Ok(Kubeconfig::load(root, path))
    }

    /// Read once, for all checks.
    pub(super) async fn kubelet_unit(&self, root: &Root) -> &KubeletUnit {
        let read = async {
            let systemd = Systemd::of(root)?;
            let service = systemd.service(KUBELET).await.ok()?;
            if !service.needs_reload || !self.may_reload_systemd {
                return Some(service);
            }
            systemd.control(&["daemon-reload"]).await.ok()?;
            systemd.service(KUBELET).await.ok()
        };
        self.unit.get_or_init(async || KubeletUnit::new(root, read.await)).await
    }
}

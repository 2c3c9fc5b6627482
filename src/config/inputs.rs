//! Gathers the layers of a request from files and URLs, and reads them into one config.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::base::failure::{Failure, Reason, Result};
use crate::base::redact;
use crate::base::secret::{Location, Secret, UrlParts};
use crate::config::agent::{AgentConfig, Fetch};
use crate::config::request::{Input, LastInputs, Request};
use crate::config::{ENV_PREFIX, Settings, credentials, implied, scrub};
use crate::format::layers::{Document, Findings, Layers, Source};
use crate::format::merge::EnvFlag;
use crate::format::yaml::{Node, Origin};
use crate::host::{Root, fs, machine, paths};
use crate::kubeadm::{self, Action, Cluster, Rendered, Target, Version, flags};
use crate::net::http::{Client, Tls};
use crate::net::obstacle::Obstacle;
use crate::net::pki;
use crate::net::proxy::Proxies;

const WEBHOOK_URL: &str = "report.webhook.url";
/// Takes the place of a token that is gone or not there yet, where a config is only checked.
const STAND_IN_TOKEN: &str = "000000.0000000000000000";

/// The variables of this process that a request carries.
pub fn environment() -> BTreeMap<String, String> {
    let is_carried = |name: &str| {
        ["PATH", "HOME"].contains(&name)
            || name.to_lowercase().ends_with("_proxy")
            || ["KUBEADM_", "SSL_CERT_"].iter().any(|prefix| name.starts_with(prefix))
    };
    let variables =
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    variables.filter(|(name, _)| is_carried(name)).collect()
}

/// A request made here and now, with nothing asked yet.
pub fn new_request(root: &Root, action: Action) -> Request {
    let id =
        pki::sha256(format!("{:?}{}", std::time::SystemTime::now(), std::process::id()).as_bytes())[..12].to_owned();
    let directory = std::env::current_dir().unwrap_or_default();
    Request {
        id,
        machine: machine::identity(root),
        action,
        environment: environment(),
        directory,
        ..Request::default()
    }
}

pub fn read_file(name: &str, path: &Path) -> Result<Option<String>> {
    fs::read_input(path)?.map(|bytes| fs::text(name, &bytes)).transpose()
}

/// Reads a file now, since it may be gone after a reboot. A URL is left for later.
pub fn capture(location: &str) -> Input {
    let mut input = Input::awaited(Location::new(location));
    let missing = || Failure::config(format!("{location}: no such file"));
    if !input.is_url() {
        match fs::read_argument(Path::new(location)).and_then(|bytes| fs::text(location, &bytes.ok_or_else(missing)?)) {
            Ok(text) => input.text = Some(text),
            Err(fault) => input.fault = Some(fault),
        }
    }
    input
}

/// Takes up the edits to those of the inputs' files that still exist. Gives a line for each that it passes over.
pub fn refresh<'a>(root: &Root, directory: &Path, inputs: impl IntoIterator<Item = &'a mut Input>) -> Vec<String> {
    let mut passed_over = Vec::new();
    for input in inputs {
        let path = directory.join(input.location.expose());
        if input.is_url() || is_pipe(&path) {
            continue;
        }
        // A power cut leaves an empty file of one that was never synced.
        if !path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
            passed_over.push(format!("{} is missing or empty, so it counts as last applied", input.location));
        } else if root.is_real() && fs::may_be_planted(&path) {
            passed_over.push(format!("any user could have written {}, so it counts as last applied", input.location));
        } else {
            *input = Input { location: input.location.clone(), ..capture(&path.to_string_lossy()) };
        }
    }
    passed_over
}

fn is_pipe(path: &Path) -> bool {
    ["/dev/stdin", "/dev/fd", "/dev/null", "/proc"].iter().any(|place| path.starts_with(place))
}

/// Gets the text of an input that has none yet.
pub async fn fetch(input: &Input, credentials: &Fetch, proxies: &Proxies) -> Result<String, Obstacle> {
    let (name, location) = (&input.location.to_string(), input.location.expose());
    let unavailable = |why: &str| Failure::new(Reason::ConfigUnavailable, format!("{name}: {why}"));
    if !input.is_url() {
        let text = read_file(name, Path::new(name))?;
        return text.filter(|text| !text.is_empty()).ok_or_else(|| unavailable("not there yet").into());
    }
    let (url, digest) = location.split_once("#sha256=").map_or((location, None), |(url, digest)| (url, Some(digest)));
    if !url.starts_with("https://") || url.contains('#') {
        return Err(
            Failure::config(format!("{name}: a URL must start with https://, and may end in #sha256=DIGEST")).into()
        );
    }
    let token = credentials
        .token_file
        .as_deref()
        .map(fs::read_secret)
        .transpose()
        .map_err(|failure| unavailable(&failure.message))?;
    let get = async {
        Client::new(url, &Tls::from_files(credentials.ca_file.as_deref(), &[])?, proxies)?
            .with_token(token)
            .get("")
            .await
    };
    let body = get.await.map_err(|error| Obstacle::new(unavailable(&error.to_string()), error))?.body;
    let actual = pki::sha256(&body);
    if digest.is_some_and(|digest| !digest.eq_ignore_ascii_case(&actual)) {
        return Err(Failure::config(format!("{name}: its digest is sha256:{actual}, not the one asked for")).into());
    }
    Ok(fs::text(name, &body)?)
}

/// Fetches the inputs at URLs, with one try each.
pub async fn fetch_all(root: &Root, request: &mut Request) -> Result<()> {
    if request.inputs().any(|input| input.is_awaited()) {
        let config = Config::read(root, request);
        for input in request.inputs().filter(|input| input.is_awaited()) {
            input.text =
                Some(fetch(input, &config.agent.fetch, &config.proxies).await.map_err(|obstacle| obstacle.failure)?);
        }
    }
    Ok(())
}

/// Whatever else lies in conf.d, such as `a.yaml~` or `a.yaml.dpkg-old`, is skipped.
fn is_layer(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let has_ending = name.rsplit_once('.').is_none_or(|(_, ending)| ["yaml", "yml", "json", "conf"].contains(&ending));
    has_ending && !name.starts_with(['.', '#']) && !name.ends_with('~') && name != "readme"
}

/// Removing a layer drops it. One whose directory or link target has gone missing counts as last applied.
fn drop_ins(
    root: &Root,
    directory: &str,
    last: &LastInputs,
    faults: &mut Vec<Failure>,
    findings: &mut Findings,
) -> Vec<Source> {
    let mut names: Vec<_> = if root.follow(directory).exists() {
        let entries = fs::list(&root.follow(directory)).map_err(|fault| faults.push(fault)).unwrap_or_default();
        let name = |entry: &PathBuf| format!("{directory}/{}", entry.file_name().unwrap_or_default().display());
        entries.iter().filter(|entry| is_layer(entry)).map(name).collect()
    } else {
        last.drop_ins.keys().filter(|name| name.starts_with(directory)).cloned().collect()
    };
    names.retain(|name| root.follow(name).metadata().map_or(true, |file| file.is_file()));
    let mut sources = Vec::new();
    for name in names {
        match (read_file(&name, &root.follow(&name)), last.drop_ins.get(&name)) {
            (Ok(Some(text)), _) => sources.push(Source { name, text, is_primary: false }),
            (Ok(None), Some(text)) => {
                findings
                    .warn(&Origin::named(&name), "it is missing, so it counts as last applied; an empty file drops it");
                sources.push(Source { name, text: text.clone(), is_primary: false });
            }
            (Ok(None), None) => {}
            (Err(fault), _) => faults.push(fault),
        }
    }
    sources
}

/// The `--layer` files of the request and of the last apply, lowest first. Of one named twice, the higher counts.
fn named_layers<'a>(request: &'a Request, last: &'a LastInputs) -> Vec<&'a Input> {
    let [lower, higher] =
        if last.layers_follow_join { [&request.layers, &last.layers] } else { [&last.layers, &request.layers] };
    let path = |input: &Input| request.directory.join(input.location.to_string());
    let is_repeated = |input: &&Input| !is_pipe(&path(input)) && higher.iter().any(|other| path(other) == path(input));
    lower.iter().filter(|input| !is_repeated(input)).chain(higher).collect()
}

/// A request's layers, read but not yet rendered. A fault in one leaves the others, and so `report`, usable.
pub struct Config {
    pub layers: Layers,
    pub agent: AgentConfig,
    pub settings: Settings,
    pub proxies: Proxies,
    pub findings: Findings,
    /// Inputs that could not be read at all.
    pub faults: Vec<Failure>,
    /// What to remember once these layers have been applied.
    pub inputs: LastInputs,
    /// The URLs with credentials that the reports need, and that no file in conf.d gives.
    pub report_urls: credentials::Urls,
    /// The inputs whose text is older than the last apply.
    pub outdated: Vec<String>,
    /// The flags of the kubelet's environment files, once `files` has read them.
    pub kubelet_env: Vec<EnvFlag>,
    pub picked: implied::Picked,
    /// A control plane's own address, which makes a join's layers those of one whatever its config said.
    pub advertised: Option<String>,
    is_scrubbed: bool,
}

impl Config {
    pub fn read(root: &Root, request: &Request) -> Self {
        let mut last = LastInputs::load(root);
        refresh(root, &request.directory, &mut last.layers);
        Self::with_last(root, request, last)
    }

    pub fn with_last(root: &Root, request: &Request, last: LastInputs) -> Self {
        let named = named_layers(request, &last);
        let given = || request.config.iter().chain(named.iter().copied());
        let mut faults: Vec<_> = given().filter_map(|input| input.fault.clone()).collect();
        let outdated = given().filter(|input| input.is_outdated).map(|input| input.location.to_string()).collect();
        let source = |input: &Input, is_primary| {
            Some(Source { name: input.location.to_string(), text: input.text.clone()?, is_primary })
        };
        let flags = |is_primary: bool| {
            let text = request.flags_layer.clone().filter(|_| is_primary == request.config.is_none())?;
            Some(Source { name: flags::LAYER_NAME.to_owned(), text, is_primary })
        };
        let mut findings = Findings::default();
        let [images, operators] = [paths::IMAGE_LAYERS, paths::OPERATOR_LAYERS]
            .map(|directory| drop_ins(root, directory, &last, &mut faults, &mut findings));
        let drop_ins: BTreeMap<_, _> =
            images.iter().chain(&operators).map(|source| (source.name.clone(), source.text.clone())).collect();
        let mut sources = images;
        sources.extend(request.config.as_ref().and_then(|config| source(config, true)).or(flags(true)));
        sources.extend(operators);
        sources.extend(named.iter().filter_map(|layer| source(layer, false)).chain(flags(false)));

        let layers = Layers::parse(&sources, &mut findings);
        let mut agent = AgentConfig::of(&layers, &mut findings);
        let absolute = |path: &Option<PathBuf>| path.as_ref().map(|path| request.directory.join(path));
        agent.token_file =
            absolute(&request.token_file).or(agent.token_file).filter(|_| request.action == Action::Join);
        agent.fetch.ca_file = absolute(&request.fetch.ca_file).or(agent.fetch.ca_file);
        agent.fetch.token_file = absolute(&request.fetch.token_file).or(agent.fetch.token_file);

        let kept = if request.is_scrubbed { credentials::load(root) } else { Default::default() };
        let restored = |name: &str, url: &str| {
            kept.get(name)
                .map(Location::expose)
                .filter(|whole| UrlParts::of(whole).public() == url)
                .unwrap_or(url)
                .to_owned()
        };
        let mut variables = environment();
        variables.retain(|name, _| name.starts_with(ENV_PREFIX));
        variables.extend(request.environment.iter().map(|(name, value)| (name.clone(), restored(name, value))));
        let mut settings = Settings::of(&agent, &variables, &mut findings);
        let mut urls =
            request.environment.keys().map(|name| (name.as_str(), variables[name].clone())).collect::<Vec<_>>();
        if let Some(webhook) = &mut settings.report.webhook {
            webhook.url = Location::new(restored(WEBHOOK_URL, webhook.url.expose()));
            if !drop_ins.values().any(|text| text.contains(webhook.url.expose())) {
                urls.push((WEBHOOK_URL, webhook.url.expose().to_owned()));
            }
        }
        urls.retain(|(name, url)| scrub::is_url_variable(name, url) && UrlParts::of(url).public() != *url);
        let report_urls = urls.into_iter().map(|(name, url)| (name.to_owned(), Location::new(url))).collect();
        secrets(request, &layers, &agent, &variables).iter().for_each(redact::remember);
        let picked = implied::pick(root, &layers, &agent, &mut findings);

        Self {
            picked,
            layers,
            agent,
            settings,
            proxies: Proxies::of(&variables),
            findings,
            faults,
            inputs: LastInputs { request: Some(request.clone()), drop_ins, ..last },
            report_urls,
            outdated,
            kubelet_env: Vec::new(),
            advertised: None,
            is_scrubbed: request.is_scrubbed,
        }
    }

    /// Fails if any layer could not be read or parsed, since rendering the rest would only add false faults.
    pub fn check(&self) -> Result<()> {
        self.faults.first().map_or_else(|| self.findings.check(), |fault| Err(fault.clone()))
    }

    /// The layers in conf.d and the files that an AgentConfig names.
    pub fn named_files(&self) -> Vec<PathBuf> {
        let Self { agent, settings: Settings { report, .. }, inputs, .. } = self;
        let hooks = agent
            .hooks
            .before
            .iter()
            .chain(&agent.hooks.after)
            .flat_map(|hook| hook.command.expose())
            .map(PathBuf::from);
        let webhook =
            report.webhook.iter().flat_map(|hook| [&hook.token_file, &hook.ca_file, &hook.cert_file, &hook.key_file]);
        let optional = webhook
            .chain([&agent.token_file, &agent.fetch.ca_file, &agent.fetch.token_file, &agent.kubernetes.ca_file])
            .chain(agent.files.iter().map(|file| &file.content_from));
        let named = optional.flatten().chain(report.machine.iter().map(|machine| &machine.kubeconfig));
        named
            .cloned()
            .chain(inputs.drop_ins.keys().map(PathBuf::from))
            .chain(hooks.filter(|word| word.is_absolute()))
            .collect()
    }

    /// The token in the token file, if there is such a file.
    pub fn token(&self) -> Result<Option<String>> {
        if self.is_scrubbed {
            return Ok(Some(STAND_IN_TOKEN.to_owned()));
        }
        let Some(path) = &self.agent.token_file else { return Ok(None) };
        let token = fs::read_secret(path).ok().map(|token| token.expose().to_owned());
        let fault = if token.is_some() { "holds no token like abcdef.<16 characters>" } else { "cannot be read" };
        let failure = || {
            Failure::new(Reason::TokenNotAccepted, format!("the token file {} {fault}", path.display()))
                .hint("write a bootstrap token to it, as UTF-8 text")
        };
        token.filter(|token| kubeadm::is_token(token)).map(Some).ok_or_else(failure)
    }

    /// Renders with the token file's token, or with a stand-in and a warning if there is none yet.
    pub fn render(&self, version: Version, action: Option<Action>, cluster: Option<&Cluster>) -> (Rendered, Findings) {
        let mut findings = self.findings.clone();
        let origin = Origin::named("the token file");
        let token = self.token().unwrap_or_else(|failure| {
            findings.warn(&origin, format!("{}; a stand-in takes its place here", failure.message));
            Some(STAND_IN_TOKEN.to_owned())
        });
        let mut layers = std::borrow::Cow::Borrowed(&self.layers);
        implied::add(&mut layers, &self.agent, &self.picked, action, &mut findings);
        if let Some(token) = token.filter(|_| action != Some(Action::Init)) {
            let is_by_file =
                self.layers.of_kind(kubeadm::JOIN).any(|document| document.body.get("discovery.file").is_some());
            let mut body = Node::default();
            let fields = ["discovery.tlsBootstrapToken", "discovery.bootstrapToken.token"];
            fields[..if is_by_file { 1 } else { 2 }]
                .iter()
                .for_each(|field| body.set(field, Node::text(&token, &origin)));
            let (kind, api_version) = (kubeadm::JOIN.to_owned(), kubeadm::V1BETA4.to_owned());
            layers.to_mut().documents.push(Document { kind, api_version, body, is_primary: false });
        }
        if let Some(address) = self.advertised.as_ref().filter(|_| action == Some(Action::Join)) {
            let mut body = Node::default();
            let origin = Origin::named("the running API server");
            body.set("controlPlane.localAPIEndpoint.advertiseAddress", Node::text(address, &origin));
            let (kind, api_version) = (kubeadm::JOIN.to_owned(), kubeadm::V1BETA4.to_owned());
            layers.to_mut().documents.push(Document { kind, api_version, body, is_primary: false });
        }
        let target = Target { version, action, cluster, kubelet_env: &self.kubelet_env };
        (kubeadm::render(&layers, &target, &mut findings), findings)
    }
}

/// Every layer's tokens and keys, and the credentials in URLs and in hooks' arguments. Other programs may print them.
fn secrets(
    request: &Request,
    layers: &Layers,
    agent: &AgentConfig,
    variables: &BTreeMap<String, String>,
) -> Vec<Secret> {
    let inputs = request.config.iter().chain(&request.layers).map(|input| input.location.expose());
    let mut urls: Vec<_> = inputs.filter(|location| location.contains("://")).collect();
    urls.extend(
        variables.iter().filter(|(name, value)| scrub::is_url_variable(name, value)).map(|(_, value)| value.as_str()),
    );
    for document in &layers.documents {
        document.body.leaves("", &mut |path, node| {
            urls.extend(
                node.as_str()
                    .filter(|text| text.contains("://") && !path.starts_with(".files") && !path.starts_with(".hooks")),
            );
        });
    }
    let hooks = agent.hooks.before.iter().chain(&agent.hooks.after).map(|hook| hook.command.expose().join(" "));
    let lines = hooks.chain([request.passed.other.join(" ")]);
    urls.into_iter()
        .flat_map(|url| UrlParts::of(url).secrets())
        .chain(lines.flat_map(|line| redact::secrets_in(&line)))
        .chain(
            layers
                .documents
                .iter()
                .flat_map(|document| kubeadm::explain::secret_values(&document.body))
                .map(Secret::new),
        )
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leftovers_in_conf_d_are_no_layers() {
        assert!(["a.yaml", "a.yml", "a.JSON", "10-gpu"].iter().all(|name| is_layer(Path::new(name))));
        for name in [
            "a.yaml~",
            "a~",
            ".a.yaml.swp",
            ".#a.yaml",
            "#a.yaml#",
            "a.yaml.dpkg-old",
            "a.yaml.rpmnew",
            "a.yaml.bak",
            "README",
            "README.md",
        ] {
            assert!(!is_layer(Path::new(name)), "{name}");
        }
    }
}

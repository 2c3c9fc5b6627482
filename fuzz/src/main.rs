//! Feeds arbitrary text to the parsers that this project wrote. `FUZZ_TARGET` picks one; `scripts/fuzz` runs it.

#![no_main]

use std::sync::LazyLock;

use kubeadm_agent::base::duration::GoDuration;
use kubeadm_agent::base::secret::Location;
use kubeadm_agent::base::{failure, redact};
use kubeadm_agent::config::jinja;
use kubeadm_agent::config::new_cluster::Endpoint;
use kubeadm_agent::format::layers::{Findings, Layers, Source};
use kubeadm_agent::format::merge::{self, Format, Rules, Syntax, reconcile};
use kubeadm_agent::format::yaml;
use kubeadm_agent::kubeadm::explain::explain;
use kubeadm_agent::kubeadm::{Target, Version, images, output, render, upgrade};
use kubeadm_agent::net::pki;
use kubeadm_agent::node::labels::Registration;
use kubeadm_agent::node::pods::Manifest;

static TARGET: LazyLock<String> = LazyLock::new(|| std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET"));

/// A form feed parts one layer from the next.
fn args(text: &str) {
    let source = |(index, text): (usize, &str)| Source { name: "f".into(), text: text.into(), is_primary: index == 0 };
    let mut findings = Findings::default();
    let layers = Layers::parse(&text.split('\x0c').enumerate().map(source).collect::<Vec<_>>(), &mut findings);
    let target =
        Target { version: Version(30 + 4 * (text.len() as u32 % 2)), action: None, cluster: None, kubelet_env: &[] };
    let rendered = render(&layers, &target, &mut findings);
    let agent = kubeadm_agent::config::agent::AgentConfig::of(&layers, &mut findings);
    explain(&rendered, &agent.merged, &agent.overridden);
    if findings.check().is_ok() {
        assert_eq!(yaml::parse("f", &rendered.text()).expect("readable output"), rendered.documents);
    }
}

fn duration(text: &str) {
    if let Ok(duration) = text.parse::<GoDuration>() {
        assert_eq!(duration.to_string().parse(), Ok(duration));
    }
}

/// A form feed parts the file from the content. A merge may be refused, but one that is made must be stable.
fn merge(text: &str, kinds: &[(Format, &str)]) -> Option<()> {
    let (file, content) = text.split_once('\x0c')?;
    let (format, path) = kinds[text.len() % kinds.len()];
    let syntax = Syntax { format, path: path.as_ref() };
    let wanted = syntax.parse_content("content", content).ok()?;
    let apply = |text: &str| {
        let current = syntax.parse("f", text).ok()?;
        let outcome = reconcile(&current, &wanted, &[], &current, Rules::SETS_ALL).ok()?;
        syntax.rewrite(text, &outcome.documents, &[content]).ok()
    };
    let once = apply(file)?;
    assert!(format != Format::KeyValue || apply(&once).as_ref() == Some(&once));
    Some(())
}

fn kubeadm_output(text: &str) {
    let errors = text.lines().filter(|line| output::phase(line).is_none() && output::is_error_text(line));
    let failure = output::classify(&errors.map(str::to_owned).collect::<Vec<_>>());
    output::unknown_phase(&failure.message);
    assert!(!failure.message.contains(char::is_control));
    kubeadm_agent::base::logs::last_error(text);
}

/// A form feed marks where a token stands.
fn redaction(text: &str) {
    const SECRET: &str = "q7w8e9r0t1y2u3i4";
    if !text.contains(SECRET) {
        let text = text.replace('\x0c', &format!(" abcdef.{SECRET} "));
        let mut lines = redact::Lines::default();
        let shown: String = text.lines().filter_map(|line| lines.redact(line)).collect();
        assert!(!shown.contains(SECRET) && !failure::presentable(&text).contains(SECRET));
    }
}

/// What is read from a node's own files and programs, and from a template.
fn readers(text: &str) {
    if let Some(pod) = Manifest::parse(text) {
        let _ = (pod.liveness_url(), pod.endpoint(), pod.reads_only_at_start("/etc/a".as_ref()));
        images::release(pod.image());
    }
    let _ = (upgrade::phases(text), images::release(text), merge::unit_command(&[text.to_owned()]));
    let _ = (merge::env_variables(text), merge::kubelet_env_flags("f", text), Registration::of([text].into_iter()));
    let _ = (pki::validity(text), pki::pins(text), Location::new(text).to_string(), text.parse::<Endpoint>());
    let _ = (jinja::with_stand_ins(text), jinja::escape_around_expressions(text));
    assert_eq!(jinja::escape(text).replace("{{ '{' }}", "{"), text);
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let key_value = ["a.env", "sysctl.conf", "a.properties", "/etc/modules"].map(|path| (Format::KeyValue, path));
    let edited = [
        (Format::Yaml, "f"),
        (Format::Toml, "f"),
        (Format::Toml, "hosts.toml"),
        (Format::Json, "f"),
        (Format::Systemd, "f"),
        (Format::KubeletEnv, "f"),
        (Format::KubeletFlags, "f"),
        (Format::StaticPod, "f"),
    ];
    match TARGET.as_str() {
        "args" => args(text),
        "duration" => duration(text),
        "key-value" => merge(text, &key_value).unwrap_or_default(),
        "edits" => merge(text, &edited).unwrap_or_default(),
        "readers" => readers(text),
        "output" => kubeadm_output(text),
        "redaction" => redaction(text),
        other => panic!("no target {other}"),
    }
});

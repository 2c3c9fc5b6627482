//! Folds the layers' `files` entries into one spec for each path.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::plan::{documents, merged_text};
use super::record::{Bytes, Content, Part, Spec};
use crate::config::Findings;
use crate::config::agent::{AgentConfig, File, MergeMode};
use crate::host::{Root, fs};
use crate::merge::{Format, Syntax};

pub type Specs = BTreeMap<PathBuf, Spec>;

/// Without a root, entries are only checked, and nothing that they name is looked up.
pub fn specs(agent: &AgentConfig, root: Option<&Root>, findings: &mut Findings) -> Specs {
    let mut specs = Specs::new();
    // Two paths that lead to one file are one file.
    let mut paths = BTreeMap::new();
    for file in &agent.files {
        let path =
            paths.entry(root.map_or_else(|| file.path.clone(), |root| root.follow(&file.path))).or_insert(&file.path);
        match add(specs.remove(*path), file, agent, root) {
            Ok(spec) => drop(specs.insert((*path).clone(), spec)),
            Err(fault) => findings.error(&file.origin, format!("{}: {fault}", file.path.display())),
        }
    }
    specs
}

fn add(lower: Option<Spec>, file: &File, agent: &AgentConfig, root: Option<&Root>) -> Result<Spec, String> {
    if !file.path.is_absolute() || file.path.file_name().is_none() {
        return Err("path must be the absolute path of a file".to_owned());
    }
    let is_unit = |unit: &&String| {
        !unit.is_empty()
            && !unit.starts_with('-')
            && unit.chars().all(|c| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c))
    };
    if let Some(unit) = file.restart.iter().find(|unit| !is_unit(unit)) {
        return Err(format!("{unit:?} is not the name of a systemd unit"));
    }
    let content = content(lower.as_ref().map(|spec| &spec.content), file, root)?;
    let mut spec = lower.unwrap_or(Spec::new(Content::Whole(Bytes::default()), agent));
    spec.content = content;
    spec.resolve = file.resolve_conflicts.unwrap_or(spec.resolve);
    spec.sensitive |= file.sensitive;
    let has_type = |unit: &str| {
        [".service", ".socket", ".target", ".mount", ".timer", ".path"].iter().any(|ending| unit.ends_with(ending))
    };
    spec.restart
        .extend(file.restart.iter().map(|unit| if has_type(unit) { unit.clone() } else { format!("{unit}.service") }));
    if let Some(mode) = &file.mode {
        let parsed = u32::from_str_radix(mode.trim_start_matches("0o"), 8).ok().filter(|mode| *mode <= 0o7777);
        // Kubernetes and Ignition write 0644 as 420, which in octal gives others what the owner lacks.
        let parsed = parsed.filter(|bits| mode.starts_with('0') || (bits | bits >> 3) & 7 & !(bits >> 6) == 0);
        spec.mode = Some(parsed.ok_or("mode must be octal, like \"0644\"")?);
    }
    if let Some((owner, root)) = file.owner.as_deref().zip(root) {
        let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
        (spec.uid, spec.gid) = (id(root, "/etc/passwd", user)?, id(root, "/etc/group", group)?);
    }
    Ok(spec)
}

impl Spec {
    pub(super) fn new(content: Content, agent: &AgentConfig) -> Self {
        Self {
            content,
            resolve: agent.resolve_conflicts,
            mode: None,
            uid: None,
            gid: None,
            sensitive: false,
            restart: Default::default(),
        }
    }
}

/// Looks in the root's own table, since an image's users are not the host's.
fn id(root: &Root, table: &str, name: &str) -> Result<Option<u32>, String> {
    if name.is_empty() {
        return Ok(None);
    }
    let rows = fs::peek(&root.follow(table)).unwrap_or_default();
    let by_name =
        || rows.lines().find_map(|row| row.strip_prefix(name)?.strip_prefix(':')?.split(':').nth(1)?.parse().ok());
    let id = name.parse().ok().or_else(by_name).or((name == "root").then_some(0));
    id.map(Some).ok_or_else(|| format!("the owner {name:?} is not in {table}; use its number"))
}

fn given_bytes(file: &File, root: Option<&Root>) -> Result<Option<Vec<u8>>, String> {
    let bytes = match (&file.content, &file.content_from, root) {
        (Some(_), Some(_), _) => return Err("give content or contentFrom, not both".to_owned()),
        (Some(text), None, _) => text.clone().into_bytes(),
        (None, Some(_), None) => Vec::new(),
        (None, Some(path), Some(root)) => fs::read_input(&root.follow(path))
            .map_err(|failure| failure.message)?
            .ok_or_else(|| format!("contentFrom: there is no {}", path.display()))?,
        (None, None, _) => return Ok(None),
    };
    let decode = |bytes| Bytes::try_from(String::from_utf8(bytes).ok()?).ok().map(|decoded| decoded.0);
    if file.encoding.is_some() {
        decode(bytes).map(Some).ok_or_else(|| "the content is not base64".to_owned())
    } else {
        Ok(Some(bytes))
    }
}

fn content(lower: Option<&Content>, file: &File, root: Option<&Root>) -> Result<Content, String> {
    let bytes = given_bytes(file, root)?;
    match (file.merge, bytes, lower) {
        (MergeMode::Replace, _, _) if !file.delete.is_empty() => Err("delete goes with merge: Content".to_owned()),
        (MergeMode::Replace, Some(bytes), _) => Ok(Content::Whole(Bytes(bytes))),
        (_, None, Some(lower)) if file.delete.is_empty() => Ok(lower.clone()),
        (MergeMode::Replace, None, _) => Err("merge: Replace needs content or contentFrom".to_owned()),
        (MergeMode::Content, bytes, lower) => {
            let text = fs::text("content", &bytes.unwrap_or_default()).map_err(|failure| failure.message)?;
            keys(lower, Part { text, delete: file.delete.clone() }, file.format, &file.path)
        }
    }
}

fn keys(lower: Option<&Content>, part: Part, format: Option<Format>, path: &Path) -> Result<Content, String> {
    let (lower_format, mut parts) = match lower {
        Some(Content::Keys { format, parts }) => (Some(*format), parts.clone()),
        _ => (None, Vec::new()),
    };
    let format = format
        .or(lower_format)
        .or(Format::of(path))
        .ok_or("its name does not tell its format; set format, or merge: Replace")?;
    if lower_format.is_some_and(|lower| lower != format) {
        return Err("a lower layer gives it another format".to_owned());
    }
    parts.push(part);
    let syntax = Syntax { format, path };
    documents(syntax, &parts).map_err(|error| error.to_string())?;
    match lower {
        Some(Content::Whole(whole)) => merged_text(syntax, &whole.0, &parts)
            .map(|text| Content::Whole(Bytes(text.into_bytes())))
            .map_err(|failure| failure.message),
        _ => Ok(Content::Keys { format, parts }),
    }
}

//! Merges content into files of several formats. No effects.
//!
//! Each format reads a text into trees and rewrites the text to mean other trees, touching only what differs.
//! `three_way` decides what the trees should be.

mod children;
mod detect;
mod directives;
mod env_file;
mod flow;
mod key_value;
mod kubelet_env;
mod kubelet_flags;
mod order;
mod splice;
mod static_pod;
mod systemd;
mod three_way;
mod toml;
mod unit_file;
mod words;
mod yaml_block;

use std::borrow::Cow;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use env_file::{assignments as env_assignments, variables as env_variables};
pub use kubelet_env::{EnvFlag, flags as kubelet_env_flags};
pub use kubelet_flags::line as kubelet_flags_line;
pub use static_pod::SEPARATOR as WORD_SEPARATOR;
pub use three_way::{Outcome, Rules, combine, reconcile};
pub use toml::key as toml_key;
pub use unit_file::command as unit_command;

use crate::format::yaml::{self, Error, Node, Origin};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Format {
    Yaml,
    Json,
    Toml,
    KeyValue,
    KubeletEnv,
    Systemd,
    #[schemars(skip)]
    KubeletFlags,
    #[schemars(skip)]
    StaticPod,
}

/// A format, and the file whose name settles its dialect.
#[derive(Clone, Copy)]
pub struct Syntax<'a> {
    pub format: Format,
    pub path: &'a Path,
}

/// A line that its reader ignores may stay in a file. In a layer's content it is a mistake.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    File,
    Content,
}

/// Moving children takes a pass at each depth, and so does putting right the aliases of an edited anchor.
const PASSES: usize = 8;

impl Syntax<'_> {
    /// Every format gives at least one document, if only an empty map.
    pub fn parse(self, name: &str, text: &str) -> Result<Vec<Node>, Error> {
        self.parse_plain(name, &Framing::of(text).1, Role::File)
    }

    /// Like `parse`, for what a layer wants of the file.
    pub fn parse_content(self, name: &str, text: &str) -> Result<Vec<Node>, Error> {
        self.parse_plain(name, &Framing::of(text).1, Role::Content)
    }

    fn parse_plain(self, name: &str, text: &str, role: Role) -> Result<Vec<Node>, Error> {
        let mut documents = match self.format {
            Format::Yaml | Format::StaticPod => yaml::parse(name, text)?,
            Format::Json => flow::parse_json(name, text)?,
            Format::Toml => vec![toml::parse(name, text, self.path)?],
            Format::KeyValue => vec![key_value::parse(name, text, key_value::Dialect::of(self.path))?],
            Format::KubeletEnv => vec![kubelet_env::parse(name, text, role)?],
            Format::Systemd => vec![systemd::parse(name, text, role)?],
            Format::KubeletFlags => vec![kubelet_flags::parse(name, text)?],
        };
        if self.format == Format::StaticPod {
            documents.iter_mut().for_each(static_pod::fold);
        }
        if documents.is_empty() {
            documents.push(Node::map::<&str>([], &Origin::named(name)));
        }
        Ok(documents)
    }

    /// The keys that an entry of `delete` goes through.
    pub fn key_path(self, dotted: &str) -> Option<Vec<String>> {
        if self.format == Format::KeyValue {
            return Some(vec![key_value::Dialect::of(self.path).key(dotted)]);
        }
        let mut keys: Vec<_> = toml_edit::Key::parse(dotted).ok()?.iter().map(|key| key.get().to_owned()).collect();
        if let (Format::KubeletEnv, Some(flag)) = (self.format, keys.get_mut(1)) {
            *flag = kubelet_env::flag_name(flag);
        }
        if let (Format::Systemd, [_, directive, entry]) = (self.format, &mut keys[..]) {
            *entry = systemd::entry_key(directive, entry);
        }
        Some(keys)
    }

    /// Changes `text` as little as it takes to mean `wanted`, and proves that by reading it back.
    ///
    /// A null document is removed. `examples` are texts whose spelling new lines may copy.
    pub fn rewrite(self, text: &str, wanted: &[Node], examples: &[&str]) -> Result<String, Error> {
        self.rewrite_parsed(text, &self.parse(&self.path.to_string_lossy(), text)?, wanted, examples)
    }

    /// The same, for a caller that has just had `parse` read `text`.
    pub fn rewrite_parsed(
        self,
        text: &str,
        parsed: &[Node],
        wanted: &[Node],
        examples: &[&str],
    ) -> Result<String, Error> {
        if self.format == Format::StaticPod {
            let mut plain = wanted.to_vec();
            plain.iter_mut().for_each(static_pod::unfold);
            return Self { format: Format::Yaml, ..self }.rewrite(text, &plain, examples);
        }
        let name = self.path.to_string_lossy();
        let (framing, mut text) = Framing::of(text);
        let has_content = |document: &&Node| !document.is_null() && document.as_map().is_none_or(|map| !map.is_empty());
        let (mut current, mut wanted) = (Cow::Borrowed(parsed), Cow::Borrowed(wanted));
        if self.format == Format::Systemd {
            wanted.to_mut().iter_mut().for_each(systemd::drop_empty_directives);
        }
        let examples: Vec<_> = examples.iter().map(|example| Framing::of(example).1).collect();
        let examples: &[_] = &Vec::from_iter(examples.iter().map(String::as_str));
        for _ in 0..PASSES {
            if current.iter().filter(has_content).eq(wanted.iter().filter(has_content)) {
                return Ok(framing.restore(text));
            }
            text = match self.format {
                Format::Yaml | Format::StaticPod => yaml_block::rewrite(&text, &current, &wanted),
                Format::Json => flow::rewrite_json(&text, &current[0], &wanted[0]),
                Format::Toml => toml::rewrite(&name, &text, &current[0], &wanted[0])?,
                Format::KeyValue => {
                    key_value::rewrite(&name, &text, &wanted[0], key_value::Dialect::of(self.path), examples)?
                }
                Format::KubeletEnv => kubelet_env::rewrite(&text, &current[0], &wanted[0]),
                Format::Systemd => systemd::rewrite(&text, &current[0], &wanted[0], examples),
                Format::KubeletFlags => kubelet_flags::rewrite(&text, &wanted[0]),
            };
            if wanted.iter().any(Node::is_null) {
                wanted.to_mut().retain(|document| !document.is_null());
            }
            let Ok(reread) = self.parse_plain(&name, &text, Role::File) else { break };
            current = Cow::Owned(reread);
        }
        Err(Origin::named(&name)
            .error("cannot make this change in place without touching other keys; use merge: Replace"))
    }
}

/// What editors put around the content. Formats see LF line ends, a final one, and no byte order mark.
struct Framing {
    has_mark: bool,
    has_crlf: bool,
    lacks_final_newline: bool,
}

impl Framing {
    fn of(text: &str) -> (Self, String) {
        let body = text.trim_start_matches('\u{feff}');
        let has_crlf = body.contains('\n') && body.matches('\n').count() == body.matches("\r\n").count();
        let lacks_final_newline = !body.is_empty() && !body.ends_with('\n');
        let mut plain = if has_crlf { body.replace("\r\n", "\n") } else { body.to_owned() };
        plain.extend(lacks_final_newline.then_some('\n'));
        (Self { has_mark: body.len() != text.len(), has_crlf, lacks_final_newline }, plain)
    }

    fn restore(&self, mut text: String) -> String {
        if self.lacks_final_newline && text.ends_with('\n') {
            text.pop();
        }
        let text = if self.has_crlf { text.replace('\n', "\r\n") } else { text };
        if self.has_mark { format!("\u{feff}{text}") } else { text }
    }
}

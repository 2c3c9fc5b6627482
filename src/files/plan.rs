//! Works out what each managed file becomes. No effects: `apply` makes exactly these changes.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::containerd_version;
use super::record::{Applied, Bytes, Content, Part, Snapshot, Spec};
use super::sensitive::holds_secrets;
use crate::base::failure::{Failure, Reason, Result};
use crate::config::agent::Resolve;
use crate::config::request::LastInputs;
use crate::format::merge::{self, Format, Rules, Syntax};
use crate::format::yaml::{self, Node, Origin};
use crate::host::fs::{self, Access};

const WHOLE_FILE: &str = "(whole file)";
const OWNER_ONLY: u32 = 0o7700;

#[derive(Default)]
pub struct Plan {
    /// One for each file that is or was managed, changed or not.
    pub changes: Vec<Change>,
    /// Why some wanted files cannot be changed. The others are changed all the same.
    pub faults: Vec<Failure>,
    /// What is left as it is, and why.
    pub notes: Vec<String>,
    /// What to remember as last applied.
    pub(super) inputs: Option<LastInputs>,
}

pub struct Change {
    pub path: PathBuf,
    pub(super) before: Option<Snapshot>,
    pub(super) after: Option<Snapshot>,
    pub(super) applied: Option<Applied>,
    pub(super) spec: Spec,
    /// The wanted keys that hold a value which the agent did not write.
    pub conflicts: Vec<String>,
}

impl Plan {
    pub fn restarts(&self) -> BTreeSet<String> {
        self.changes.iter().filter(|change| change.writes()).flat_map(|change| change.spec.restart.clone()).collect()
    }

    /// The conflicts of the files with this policy, a line for each file.
    pub fn conflicts(&self, resolve: Resolve) -> Vec<String> {
        let conflicting =
            self.changes.iter().filter(|change| change.spec.resolve == resolve && !change.conflicts.is_empty());
        conflicting.map(|change| format!("{}: {}", change.path.display(), change.conflicts.join(", "))).collect()
    }

    pub fn check_faults(&self) -> Result<()> {
        let messages: Vec<_> = self.faults.iter().map(|fault| fault.message.as_str()).collect();
        match self.faults.first() {
            Some(first) => Err(Failure::new(first.reason, messages.join(" | "))
                .hint("fix or remove the file, or correct its entry; the other files are not held up")),
            None => Ok(()),
        }
    }

    pub fn check_conflicts(&self) -> Result<()> {
        match self.conflicts(Resolve::None).join("; ") {
            keys if keys.is_empty() => Ok(()),
            keys => Err(Failure::new(
                Reason::FileConflict,
                format!("keys hold values that the agent did not write: {keys}"),
            )),
        }
    }
}

impl Change {
    /// Leaves the file as it is, and no longer manages it.
    pub(super) fn letting_go(path: &Path, last: &Applied) -> Self {
        let spec = last.spec.clone();
        Self { path: path.to_owned(), before: None, after: None, applied: None, spec, conflicts: Vec::new() }
    }

    /// Gives a file that no layer names new content, with the same care as any other.
    pub(super) fn rewriting(path: &Path, before: Snapshot, text: String) -> Self {
        let after = Snapshot { bytes: Bytes(text.into_bytes()), access: before.access };
        let spec = Spec::new(Content::Whole(after.bytes.clone()), &Default::default());
        Self {
            path: path.to_owned(),
            before: Some(before),
            after: Some(after),
            applied: None,
            spec,
            conflicts: Vec::new(),
        }
    }

    /// What the file will hold, if that is text.
    pub fn text_after(&self) -> Option<&str> {
        str::from_utf8(&self.after.as_ref()?.bytes.0).ok()
    }

    pub fn restarts(&self) -> &BTreeSet<String> {
        &self.spec.restart
    }

    pub fn removes(&self) -> bool {
        self.writes() && self.after.is_none()
    }

    pub fn writes(&self) -> bool {
        self.before != self.after
    }

    /// A unified diff, without the values of a sensitive file.
    pub fn diff(&self) -> String {
        let [before, after] = [&self.before, &self.after].map(Option::as_ref);
        let [old_name, new_name] = [before, after]
            .map(|file| if file.is_some() { self.path.display().to_string() } else { "/dev/null".to_owned() });
        let mut diff = format!("--- {old_name}\n+++ {new_name}\n");
        if let Some((old, new)) =
            before.zip(after).map(|(old, new)| (old.access, new.access)).filter(|(old, new)| old != new)
        {
            let shown =
                |access: Access| format!("{:04o} {}:{}", access.mode, access.uid.unwrap_or(0), access.gid.unwrap_or(0));
            diff += &format!("mode and owner: {} -> {}\n", shown(old), shown(new));
        }
        let is_manifest = matches!(self.spec.content, Content::Keys { format: Format::StaticPod, .. });
        // kubeadm makes its manifests and the kubelet's files private without putting a secret in them.
        let is_private = |file: &Snapshot| {
            (file.access.mode & 0o044 == 0 && !crate::host::paths::is_kubelet_setting(&self.path) && !is_manifest)
                || holds_secrets(&self.path, &file.bytes.0)
        };
        let [old, new] = [before, after].map(|file| str::from_utf8(file.map_or(&[], |file| &file.bytes.0)));
        match (old, new) {
            _ if self.spec.sensitive || before.into_iter().chain(after).any(is_private) => {
                diff + "(sensitive: the content is not shown)\n"
            }
            (Ok(old), Ok(new)) => {
                let lines =
                    similar::TextDiff::configure().timeout(std::time::Duration::from_secs(1)).diff_lines(old, new);
                diff + &lines.unified_diff().to_string()
            }
            _ => diff + "(not text)\n",
        }
    }
}

/// The documents that the parts stand for together.
pub fn documents(syntax: Syntax, parts: &[Part]) -> Result<Vec<Node>, yaml::Error> {
    let origin = Origin::named("delete");
    let mut combined = Vec::new();
    for part in parts {
        let mut documents = syntax.parse_content("content", &part.text)?;
        if documents.iter().any(|document| document.as_map().is_none() && document.as_list().is_none()) {
            return Err(Origin::named("content").error("expected keys and values"));
        }
        for dotted in &part.delete {
            let keys = syntax
                .key_path(dotted)
                .ok_or_else(|| origin.error(format!("{dotted:?} is not a path like a.b or a.\"b.c\"")))?;
            let mut node = &mut documents[0];
            for key in keys {
                if node.as_map().is_none() {
                    *node = Node::map::<&str>([], &origin);
                }
                node = node.as_map_mut().ok_or_else(|| origin.error("expected a map"))?.entry(key).or_default();
            }
            *node = Node::default();
        }
        merge::combine(&mut combined, documents)?;
    }
    Ok(combined)
}

/// A text with the parts merged in, whatever it held.
pub fn merged_text(syntax: Syntax, bytes: &[u8], parts: &[Part]) -> Result<String> {
    let name = syntax.path.to_string_lossy();
    let text = fs::text(&name, bytes)?;
    let current = syntax.parse(&name, &text)?;
    let outcome = merge::reconcile(&current, &documents(syntax, parts)?, &[], &current, Rules::SETS_ALL)?;
    Ok(syntax.rewrite_parsed(&text, &current, &outcome.documents, &texts(parts))?)
}

fn texts(parts: &[Part]) -> Vec<&str> {
    parts.iter().map(|part| part.text.as_str()).collect()
}

/// What one file's content becomes, and what it would be without the agent.
struct Merged {
    bytes: Option<Bytes>,
    base: Option<Bytes>,
    conflicts: Vec<String>,
}

/// `wanted` is absent for a file that the layers no longer name. With `is_foreign`, the values that the file had
/// before the agent are an operator's, not an image's.
pub fn change(
    path: &Path,
    wanted: Option<&Spec>,
    last: Option<&Applied>,
    before: Option<Snapshot>,
    is_foreign: bool,
) -> Result<Option<Change>> {
    let Some(spec) = wanted.or(last.map(|last| &last.spec)) else { return Ok(None) };
    let format = |spec: &Spec| if let Content::Keys { format, .. } = spec.content { Some(format) } else { None };
    let is_pristine =
        last.is_none_or(|last| last.pristine.is_some() && last.pristine == before.as_ref().map(Snapshot::digest));
    // What the file holds now may be as secret as it was when it was written.
    let shown = Spec { sensitive: spec.sensitive || last.is_some_and(|last| last.spec.sensitive), ..spec.clone() };
    if last.is_some_and(|last| format(&last.spec) != format(spec)) {
        let undone = change(path, None, last, before.clone(), is_foreign)?.and_then(|undone| undone.after);
        return Ok(change(path, wanted, None, undone, is_foreign || !is_pristine)?.map(|change| Change {
            before,
            spec: shown,
            ..change
        }));
    }
    let rules = Rules {
        trusts_base: !is_foreign && spec.resolve != Resolve::Preserve,
        overwrites: spec.resolve == Resolve::Overwrite,
        undoes_all: false,
    };
    let base = last.map_or(before.as_ref(), |last| last.base.as_ref());
    let sides = Sides {
        current: before.as_ref().map(|file| &file.bytes),
        base: base.map(|file| &file.bytes),
        wanted: wanted.map(|spec| &spec.content),
        last: last.map(|last| &last.spec.content),
    };
    let merged = match format(spec) {
        Some(format) => sides.keys(Syntax { format, path }, rules, is_pristine)?,
        None => sides.whole(rules),
    };
    let mut access = access(wanted, last.map(|last| &last.spec), before.as_ref().or(base), base);
    if wanted.is_none_or(|spec| spec.mode.is_none()) {
        // Any other mode than the default is an operator's choice.
        let is_new_secret = base.is_none()
            && access.mode == Access::PUBLIC.mode
            && merged.bytes.as_ref().is_some_and(|bytes| holds_secrets(path, &bytes.0));
        let original = base.filter(|base| merged.bytes.as_ref() == Some(&base.bytes));
        if wanted.is_some_and(|spec| spec.sensitive || is_new_secret) {
            access.mode &= OWNER_ONLY;
        } else if let Some(original) = original.filter(|_| shown.sensitive) {
            access.mode = original.access.mode;
        }
    }
    let after = merged.bytes.map(|bytes| Snapshot { bytes, access });
    let applied = wanted.map(|spec| Applied {
        spec: spec.clone(),
        base: merged.base.map(|bytes| Snapshot { bytes, access: base.map_or(access, |base| base.access) }),
        pristine: after.as_ref().filter(|_| is_pristine).map(Snapshot::digest),
        target: None,
        upgrade: None,
    });
    Ok(Some(Change { path: path.to_owned(), before, after, applied, spec: shown, conflicts: merged.conflicts }))
}

/// A mode or owner that the layers no longer name goes back to the original.
fn access(wanted: Option<&Spec>, last: Option<&Spec>, current: Option<&Snapshot>, base: Option<&Snapshot>) -> Access {
    let current = current.map_or(Access::PUBLIC, |file| file.access);
    let pick = |named: fn(&Spec) -> Option<u32>, held: fn(Access) -> Option<u32>| {
        wanted.and_then(named).or(last.and_then(named).and(base).and_then(|base| held(base.access))).or(held(current))
    };
    let mode = pick(|spec| spec.mode, |access| Some(access.mode)).unwrap_or(current.mode);
    Access { mode, uid: pick(|spec| spec.uid, |access| access.uid), gid: pick(|spec| spec.gid, |access| access.gid) }
}

/// Takes a value that kubeadm has only spelled otherwise, or left out as the default, for the one that we gave it.
fn respell(config: &mut Node, ours: &Node) {
    ours.leaves("", &mut |path, value| {
        let field = path.trim_start_matches('.');
        if ours.get(field).is_some() && crate::kubeadm::same_kubelet_value(field, config.get(field), Some(value)) {
            config.set(field, value.clone());
        }
    });
}

struct Sides<'a> {
    current: Option<&'a Bytes>,
    base: Option<&'a Bytes>,
    wanted: Option<&'a Content>,
    last: Option<&'a Content>,
}

impl Sides<'_> {
    fn whole(&self, rules: Rules) -> Merged {
        let [wanted, last] = [self.wanted, self.last]
            .map(|content| if let Some(Content::Whole(bytes)) = content { Some(bytes) } else { None });
        let is_free = if last.is_some() { self.current == last } else { self.current.is_none() || rules.trusts_base };
        let is_conflict = wanted.is_some() && wanted != self.current && !is_free;
        let bytes = if is_free || (is_conflict && rules.overwrites) { wanted.or(self.base) } else { self.current };
        Merged {
            bytes: bytes.cloned(),
            base: self.base.cloned(),
            conflicts: is_conflict.then(|| WHOLE_FILE.to_owned()).into_iter().collect(),
        }
    }

    fn keys(&self, syntax: Syntax, rules: Rules, is_pristine: bool) -> Result<Merged> {
        let name = syntax.path.to_string_lossy();
        let [parts, last_parts] = [self.wanted, self.last]
            .map(|content| if let Some(Content::Keys { parts, .. }) = content { &parts[..] } else { &[] });
        let text_of = |bytes: Option<&Bytes>| fs::text(&name, bytes.map_or(&[], |bytes| &bytes.0));
        let (text, base_text) = (text_of(self.current)?, text_of(self.base)?);
        let parsed = syntax.parse(&name, &text)?;
        let base =
            if base_text == text { Cow::Borrowed(&parsed) } else { Cow::Owned(syntax.parse(&name, &base_text)?) };
        let mut current = Cow::Borrowed(&parsed);
        let (mut wanted, last) = (documents(syntax, parts)?, documents(syntax, last_parts)?);
        if let (Format::Toml, Some(wanted), true) =
            (syntax.format, wanted.first_mut(), containerd_version::is_config(syntax.path))
        {
            let unmanaged = merge::reconcile(&current, &[], &last, &base, rules)?.documents;
            containerd_version::fit(syntax.path, &unmanaged[0], wanted)
                .map_err(|fault| Failure::config(format!("{name}: {fault}")))?;
        }
        if syntax.path == Path::new(crate::host::paths::KUBELET_CONFIG) && self.current.is_some() {
            last.iter().chain(&wanted).for_each(|ours| respell(&mut current.to_mut()[0], ours));
        }
        let outcome = merge::reconcile(&current, &wanted, &last, &base, rules)?;
        let is_blank = |documents: &[Node]| {
            documents.iter().all(|document| document.is_null() || document.as_map().is_some_and(|map| map.is_empty()))
        };
        // Starting again from the original gives back its very bytes for the keys that are no longer wanted.
        let from_base = || {
            let rewrite = || syntax.rewrite_parsed(&base_text, &base, &outcome.documents, &texts(parts)).ok();
            (is_pristine && !last.is_empty()).then(rewrite)?
        };
        let rewrite = |wanted: &[Node], examples: &[&str]| syntax.rewrite_parsed(&text, &parsed, wanted, examples);
        let bytes = if self.base.is_none() && is_blank(&outcome.documents) && (is_pristine || self.current.is_none()) {
            None
        } else if outcome.documents == *current {
            self.current.cloned()
        } else {
            let text = from_base().map_or_else(|| rewrite(&outcome.documents, &texts(parts)), Ok)?;
            Some(Bytes(text.into_bytes()))
        };
        let base = if is_pristine || self.current.is_none() {
            self.base.cloned()
        } else {
            let undone = merge::reconcile(&current, &[], &last, &base, Rules::SETS_ALL)?.documents;
            let text = rewrite(&undone, &[&base_text])?;
            (self.base.is_some() || !is_blank(&undone)).then(|| Bytes(text.into_bytes()))
        };
        Ok(Merged { bytes, base, conflicts: outcome.conflicts })
    }
}

//! Merges systemd's units, drop-ins and own settings. The tree is section, directive, and the directive's entries.

use std::collections::HashMap;
use std::ops::Range;

use indexmap::IndexMap;
use similar::{Algorithm, DiffTag};

use super::children::PATCH;
use super::directives::Kind;
use super::splice::Splices;
use super::unit_file::{self, Assignment, Section, joined};
use super::{Role, words};
use crate::format::yaml::{Error, Map, Node, Origin};

/// The entry for an empty assignment, which clears what came before it, in other files too.
const RESET: &str = "(reset)";
/// The entry for all lines of a directive that is replaced as a whole.
const WHOLE: &str = "(whole)";

type Directives<'a> = IndexMap<&'a str, Vec<&'a Assignment<'a>>>;

fn by_name<'a>(sections: &'a [Section]) -> IndexMap<&'a str, Directives<'a>> {
    let mut names: IndexMap<_, Directives> = IndexMap::new();
    for section in sections {
        let directives = names.entry(section.name).or_default();
        for assignment in &section.assignments {
            directives.entry(assignment.directive).or_default().push(assignment);
        }
    }
    names
}

/// The assignments up to the last empty one, and those that count.
fn split_at_reset<'a, 'b>(all: &'a [&'b Assignment<'b>]) -> (&'a [&'b Assignment<'b>], &'a [&'b Assignment<'b>]) {
    all.split_at(all.iter().rposition(|assignment| assignment.value.is_empty()).map_or(0, |reset| reset + 1))
}

/// The key of the entry that a line, word or variable is.
pub fn entry_key(directive: &str, spelled: &str) -> String {
    match Kind::of(directive) {
        // A line may hold a secret, and messages leave out a key in parentheses.
        Kind::Whole | Kind::Lines => format!("({})", joined(spelled)),
        Kind::Words => words::unquote(&joined(spelled)),
        Kind::Variables => words::unquote(&joined(spelled)).split('=').next().unwrap_or_default().to_owned(),
    }
}

/// One spelling for those that differ only in quotes and line breaks.
fn meaning(kind: Kind, spelled: &str) -> String {
    let text = joined(spelled);
    let unquoted = words::unquote(&text);
    let is_word = matches!(kind, Kind::Words | Kind::Variables);
    if !is_word || text.contains('\\') || unquoted.contains('"') {
        text
    } else if unquoted.is_empty() || unquoted.contains([' ', '\t', '\'']) {
        format!("\"{unquoted}\"")
    } else {
        unquoted
    }
}

fn pieces<'a>(assignment: &'a Assignment) -> &'a [Range<usize>] {
    match Kind::of(assignment.directive) {
        Kind::Whole | Kind::Lines => std::slice::from_ref(&assignment.value),
        Kind::Words | Kind::Variables => &assignment.words,
    }
}

pub fn parse(name: &str, text: &str, role: Role) -> Result<Node, Error> {
    let (file, origin) = (unit_file::read(text), Origin::named(name));
    if role == Role::Content
        && let Some((at, message)) = file.fault.or_else(|| stray_word(text, &file.sections))
    {
        return Err(Origin::of_byte(name, text.as_bytes(), at).error(message));
    }
    let section = |directives: Directives| {
        let entries = directives.iter().map(|(name, all)| (*name, directive_node(text, name, all, role, &origin)));
        Node::map(entries, &origin)
    };
    Ok(Node::map(by_name(&file.sections).into_iter().map(|(name, directives)| (name, section(directives))), &origin))
}

fn stray_word(text: &str, sections: &[Section]) -> Option<(usize, &'static str)> {
    let assignments = sections.iter().flat_map(|section| &section.assignments);
    let mut variables = assignments.filter(|line| Kind::of(line.directive) == Kind::Variables).flat_map(pieces);
    let is_variable = |word: &str| word.split_once('=').is_some_and(|(name, _)| super::env_file::is_name(name));
    let stray = variables.find(|word| !is_variable(&words::unquote(&text[(*word).clone()])))?;
    Some((stray.start, "expected NAME=value; a value with spaces needs quotes, like \"NAME=a b\""))
}

fn directive_node(text: &str, directive: &str, all: &[&Assignment], role: Role, origin: &Origin) -> Node {
    let (kind, (cleared, live)) = (Kind::of(directive), split_at_reset(all));
    let mut entries = Map::default();
    if !cleared.is_empty() {
        if role == Role::Content {
            entries.insert(PATCH.to_owned(), Node::text("replace", origin));
        }
        entries.insert(RESET.to_owned(), Node::text("", origin));
    }
    let spelled = live.iter().flat_map(|assignment| pieces(assignment)).map(|piece| &text[piece.clone()]);
    let value = |spelled| Node::text(meaning(kind, spelled), origin);
    if kind != Kind::Whole {
        for spelled in spelled {
            let mut key = entry_key(directive, spelled);
            // A command that is listed twice runs twice.
            while kind == Kind::Lines && entries.contains_key(&key) {
                key.push('+');
            }
            entries.insert(key, value(spelled));
        }
    } else if !live.is_empty() {
        entries.insert(WHOLE.to_owned(), Node::list(spelled.map(value), origin));
    }
    let node = Node::map(entries, origin);
    if kind == Kind::Lines { node.ordered() } else { node }
}

/// A directive without entries has no line that could stand for it.
pub fn drop_empty_directives(document: &mut Node) {
    for section in document.as_map_mut().into_iter().flat_map(|map| map.values_mut()).filter_map(Node::as_map_mut) {
        section.retain(|_, directive| directive.as_map().is_some_and(|entries| !entries.is_empty()));
    }
}

fn child<'a>(node: &'a Node, key: &str) -> Option<&'a Node> {
    node.as_map()?.get(key)
}

/// The lines or words of a directive, with their keys.
fn values(directive: &Node) -> Vec<(&str, &str)> {
    let entries = directive.as_map().into_iter().flatten().filter(|(key, _)| *key != RESET);
    let items = entries.flat_map(|(key, node)| {
        node.as_list().unwrap_or(std::slice::from_ref(node)).iter().map(move |item| (key.as_str(), item))
    });
    items.filter_map(|(key, item)| Some((key, item.as_str()?))).collect()
}

pub fn rewrite(text: &str, old: &Node, new: &Node, examples: &[&str]) -> String {
    let mut editor = Editor { splices: Splices::new(text), spellings: HashMap::new() };
    for example in [text].iter().chain(examples) {
        for assignment in unit_file::read(example).sections.iter().flat_map(|section| &section.assignments) {
            let kind = Kind::of(assignment.directive);
            let spelled = pieces(assignment).iter().map(|piece| &example[piece.clone()]);
            editor.spellings.extend(spelled.map(|piece| ((assignment.directive, meaning(kind, piece)), piece)));
        }
    }
    let sections = unit_file::read(text).sections;
    let held = by_name(&sections);
    for section in sections.iter().filter(|section| child(new, section.name).is_none()) {
        editor.splices.replace(section.header.clone(), "");
    }
    for (section, directives) in &held {
        for (directive, all) in directives {
            match [old, new].map(|document| child(child(document, section)?, directive)) {
                [_, None] => editor.remove(all),
                [old, Some(new)] if old != Some(new) => editor.edit(directive, all, new),
                _ => {}
            }
        }
    }
    let mut is_first = text.is_empty();
    for (name, directives) in new.as_map().into_iter().flatten() {
        let is_new = |directive: &str| held.get(name.as_str()).is_none_or(|held| !held.contains_key(directive));
        let added = directives.as_map().into_iter().flatten().filter(|(directive, _)| is_new(directive));
        let lines: String = added.map(|(directive, node)| editor.new_directive(directive, node)).collect();
        if let Some(section) = sections.iter().rfind(|section| section.name == name) {
            editor.splices.insert(section.assignments.last().map_or(section.header.end, |last| last.lines.end), lines);
        } else {
            let gap = if std::mem::take(&mut is_first) { "" } else { "\n" };
            editor.splices.insert_last(text.len(), format!("{gap}[{name}]\n{lines}"));
        }
    }
    editor.splices.finish()
}

struct Editor<'a> {
    splices: Splices<'a>,
    /// How the layers or the file spell each value of each directive.
    spellings: HashMap<(&'a str, String), &'a str>,
}

impl Editor<'_> {
    fn spell(&self, directive: &str, value: &str) -> String {
        self.spellings.get(&(directive, value.to_owned())).copied().unwrap_or(value).to_owned()
    }

    fn lines(&self, directive: &str, values: &[(&str, &str)]) -> String {
        let mut spelled: Vec<_> = values.iter().map(|(_, value)| self.spell(directive, value)).collect();
        if Kind::of(directive) == Kind::Words && !spelled.is_empty() {
            spelled = vec![spelled.join(" ")];
        }
        spelled.iter().map(|value| format!("{directive}={value}\n")).collect()
    }

    fn new_directive(&self, directive: &str, node: &Node) -> String {
        let reset = if child(node, RESET).is_some() { format!("{directive}=\n") } else { String::new() };
        reset + &self.lines(directive, &values(node))
    }

    fn remove(&mut self, assignments: &[&Assignment]) {
        for assignment in assignments {
            self.splices.replace(assignment.lines.clone(), "");
        }
    }

    fn edit(&mut self, directive: &str, all: &[&Assignment], new: &Node) {
        let (cleared, live) = split_at_reset(all);
        if child(new, RESET).is_none() {
            self.remove(cleared);
        } else if cleared.is_empty() {
            self.splices.insert(all[0].lines.start, format!("{directive}=\n"));
        }
        let end = all[all.len() - 1].lines.end;
        match Kind::of(directive) {
            Kind::Whole | Kind::Lines => self.edit_lines(directive, live, &values(new), end),
            Kind::Words | Kind::Variables => self.edit_words(directive, live, &values(new), end),
        }
    }

    fn edit_lines(&mut self, directive: &str, live: &[&Assignment], wanted: &[(&str, &str)], end: usize) {
        let old: Vec<_> = live.iter().map(|line| joined(&self.splices.text[line.value.clone()])).collect();
        let new: Vec<_> = wanted.iter().map(|(_, value)| (*value).to_owned()).collect();
        let mut next = 0;
        for operation in similar::capture_diff_slices(Algorithm::Myers, &old, &new) {
            let (tag, gone, come) = operation.as_tag_tuple();
            let gone = next..next + gone.len();
            next = gone.end;
            if tag == DiffTag::Equal {
                continue;
            }
            if gone.len() == come.len() {
                for (line, value) in live[gone].iter().zip(&new[come]) {
                    self.splices.replace(line.value.clone(), self.spell(directive, value));
                }
            } else {
                let at = live.get(gone.start).map_or(end, |line| self.splices.with_comments(line.lines.start));
                self.splices.insert(at, self.lines(directive, &wanted[come]));
                self.remove(&live[gone]);
            }
        }
    }

    fn edit_words(&mut self, directive: &str, live: &[&Assignment], wanted: &[(&str, &str)], end: usize) {
        let text = self.splices.text;
        let values: HashMap<_, _> = wanted.iter().copied().collect();
        let key = |word: &Range<usize>| entry_key(directive, &text[word.clone()]);
        // Of a variable that is set twice the last counts.
        let held: HashMap<_, _> = live.iter().flat_map(|line| &line.words).map(|word| (key(word), word)).collect();
        for line in live {
            let words: Vec<_> =
                line.words.iter().map(|word| (word.clone(), values.contains_key(&*key(word)))).collect();
            if words.iter().any(|(_, stays)| *stays) {
                words::remove(&mut self.splices, &words);
            } else {
                self.remove(&[line]);
            }
        }
        let mut added = Vec::new();
        for &(key, value) in wanted {
            match held.get(key) {
                Some(&word) if meaning(Kind::of(directive), &text[word.clone()]) == value => {}
                Some(&word) => self.splices.replace(word.clone(), self.spell(directive, value)),
                None => added.push((key, value)),
            }
        }
        self.splices.insert(end, self.lines(directive, &added));
    }
}

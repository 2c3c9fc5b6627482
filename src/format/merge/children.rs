//! Tells which child of one version of a map or list is which of another.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;

use crate::format::yaml::{Node, Value};

/// A key or name, what qualifies it (a port's protocol), and how many earlier items have the same.
pub type Key<'a> = (&'a str, &'a str, usize);
pub type Children<'a> = IndexMap<Key<'a>, &'a Node, foldhash::fast::RandomState>;

pub const PATCH: &str = "$patch";

/// The fields that identify the items of a list.
#[derive(Clone, Copy)]
pub struct ListKey {
    /// The first that an item has counts.
    fields: &'static [&'static str],
    /// A second field, and its default.
    qualifier: Option<(&'static str, &'static str)>,
}

const NAME: ListKey = ListKey::by(&["name"]);

/// Kubernetes' merge keys other than `name`, and that of registries.conf.
const LIST_KEYS: [(&str, ListKey); 8] = [
    ("volumeMounts", ListKey::by(&["mountPath"])),
    ("volumeDevices", ListKey::by(&["devicePath"])),
    ("ports", ListKey { fields: &["containerPort", "port"], qualifier: Some(("protocol", "TCP")) }),
    ("hostAliases", ListKey::by(&["ip"])),
    ("topologySpreadConstraints", ListKey { fields: &["topologyKey"], qualifier: Some(("whenUnsatisfiable", "")) }),
    ("ownerReferences", ListKey::by(&["uid"])),
    ("conditions", ListKey::by(&["type"])),
    ("registry", ListKey::by(&["prefix", "location"])),
];

impl ListKey {
    const fn by(fields: &'static [&'static str]) -> Self {
        Self { fields, qualifier: None }
    }

    /// For the list that is the value of `field`.
    pub fn of(field: &str) -> Self {
        LIST_KEYS.iter().find(|(name, _)| *name == field).map_or(NAME, |(_, key)| *key)
    }

    fn read(self, item: &Node) -> Option<(&str, &str)> {
        let qualifier = self.qualifier.map_or("", |(field, default)| item.get_str(field).unwrap_or(default));
        Some((self.fields.iter().find_map(|field| item.get_str(field))?, qualifier))
    }

    /// A map's entries, or a list's items if each has a key or a name.
    ///
    /// An item that leaves out a part of its key stands for the first one in `others` that it fits.
    pub fn children<'a>(self, node: &'a Node, others: &[Option<&'a Node>]) -> Option<Children<'a>> {
        if let Value::Map(map) = &node.value {
            return Some(map.iter().map(|(key, item)| ((key.as_str(), "", 0), item)).collect());
        }
        let others = || others.iter().flatten().filter_map(|other| other.as_list()).flatten();
        let identify = |item: &'a Node| {
            if let Some(key) = self.read(item) {
                let lacks_qualifier = self.qualifier.is_some() && key.1.is_empty();
                let fuller = || others().filter_map(|other| self.read(other)).find(|other| other.0 == key.0);
                return Some(if lacks_qualifier { fuller().unwrap_or(key) } else { key });
            }
            if is_replace_marker(item) {
                return Some((PATCH, PATCH));
            }
            let name = item.get_str("name")?;
            let namesake = others().find(|other| other.get_str("name") == Some(name));
            Some(namesake.and_then(|other| self.read(other)).unwrap_or((name, "name")))
        };
        let mut seen = HashMap::new();
        let mut number =
            |key: (&'a str, &'a str)| (key.0, key.1, *seen.entry(key).and_modify(|n| *n += 1).or_insert(0));
        node.as_list()?.iter().map(|item| Some((number(identify(item)?), item))).collect()
    }

    /// Gives `item` back the fields that identified it in `whole`.
    pub fn restore(self, item: &mut Node, whole: &Node) {
        let qualifier = self.qualifier.map(|(field, _)| field);
        let key = self.fields.iter().copied().find(|field| whole.get(field).is_some());
        for field in key.into_iter().chain(qualifier).chain(["name"]) {
            if let (None, Some(value)) = (item.get(field), whole.get(field)) {
                item.set(field, value.clone());
            }
        }
    }
}

/// The item `$patch: replace`, which speaks of its list.
pub fn is_replace_marker(item: &Node) -> bool {
    item.get_str(PATCH) == Some("replace") && item.as_map().is_some_and(|map| map.len() == 1)
}

/// The children of both, if they can be paired. Any pairing gives the right text; a good one keeps the comments.
pub fn editable<'a>(old: &'a Node, new: &'a Node) -> Option<(Children<'a>, Children<'a>)> {
    if old.as_map().is_some() != new.as_map().is_some() {
        return None;
    }
    let pair = |key: ListKey| key.children(old, &[]).zip(key.children(new, &[]));
    let is_unique = |(before, after): &(Children, Children)| before.keys().chain(after.keys()).all(|key| key.2 == 0);
    let keys = [NAME].into_iter().chain(LIST_KEYS.map(|(_, key)| key));
    keys.clone().filter_map(pair).find(is_unique).or_else(|| keys.filter_map(pair).next())
}

fn has_order(node: &Node) -> bool {
    node.as_list().is_some() || node.is_ordered()
}

pub struct Added<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    /// The index of the old child that it goes in front of. Without one it goes last.
    pub successor: Option<usize>,
}

pub fn added<'a>(old: &Node, before: &Children<'a>, after: &Children<'a>) -> Vec<Added<'a>> {
    let (mut added, mut successor) = (Vec::new(), None);
    for (key, node) in after.iter().rev() {
        match before.get_index_of(key) {
            Some(index) => successor = has_order(old).then_some(index),
            None => added.push(Added { name: key.0, node, successor }),
        }
    }
    added.reverse();
    added
}

/// For each child that changes places, the index of its new place and of its old one.
///
/// An editor that moves children leaves their other changes to its next pass.
pub fn moves(old: &Node, before: &Children, after: &Children) -> Vec<(usize, usize)> {
    if !has_order(old) {
        return Vec::new();
    }
    let sources: Vec<_> = after.keys().filter_map(|key| before.get_index_of(key)).collect();
    let kept: HashSet<_> = sources.iter().copied().collect();
    (0..before.len()).filter(|index| kept.contains(index)).zip(sources).filter(|(to, from)| to != from).collect()
}

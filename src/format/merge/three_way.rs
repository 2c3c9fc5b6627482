//! Decides each key's value from what is wanted, what was applied last, and what the file holds now.

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use super::children::{Children, Key, ListKey, PATCH, is_replace_marker};
use super::order::{self, Order, Orders};
use super::toml;
use crate::format::yaml::{Error, Node};

/// What to do where a wanted key holds a value that the agent did not write.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// Whether a value that has not changed since the agent first saw it is the image's, and free to set.
    pub trusts_base: bool,
    /// Whether to set a conflicting key all the same. It is listed either way.
    pub overwrites: bool,
    /// Whether a key that is no longer wanted gets its original value even if someone has changed it.
    pub undoes_all: bool,
}

impl Rules {
    /// Lets no value stand in the way.
    pub const SETS_ALL: Self = Self { trusts_base: true, overwrites: true, undoes_all: true };
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// In the order of the file's own. A null is a document that goes.
    pub documents: Vec<Node>,
    pub conflicts: Vec<String>,
}

/// The four versions of one value. `base` is the file as it would be without the agent.
#[derive(Clone, Copy)]
struct Sides<'a> {
    current: Option<&'a Node>,
    wanted: Option<&'a Node>,
    last: Option<&'a Node>,
    base: Option<&'a Node>,
}

/// In `wanted` and `last`, a null or an item with `$patch: delete` stands for a key that must be absent, and
/// `$patch: replace` makes a map or list one value.
pub fn reconcile(
    current: &[Node],
    wanted: &[Node],
    last: &[Node],
    base: &[Node],
    rules: Rules,
) -> Result<Outcome, Error> {
    let mut slots: Vec<_> = current.iter().filter(|document| !is_blank(document)).collect();
    let present = slots.len();
    let (wanted, last) = (place(&mut slots, wanted)?, place(&mut slots, last)?);
    let base: Vec<_> = base.iter().collect();
    let mut walk = Walk { rules, path: Vec::new(), conflicts: Vec::new() };
    let mut documents = Vec::new();
    for (slot, document) in slots.iter().enumerate() {
        walk.path =
            document.get_str("kind").filter(|_| slots.len() > 1).map(|kind| format!("{kind}:")).into_iter().collect();
        let sides = Sides {
            current: (slot < present).then_some(*document),
            wanted: wanted.get(&slot).copied(),
            last: last.get(&slot).copied(),
            base: find(&base, document, slot).ok().flatten().map(|index| base[index]),
        };
        documents.push(walk.value("", sides).unwrap_or_default());
    }
    if documents.iter().all(Node::is_null) {
        documents.resize(documents.len().max(1), Node::default());
        documents[0] = Node::map::<&str>([], &Default::default());
    }
    walk.conflicts.dedup();
    Ok(Outcome { documents, conflicts: walk.conflicts })
}

/// Gives each document the slot of the one it matches, or a new slot.
fn place<'a>(slots: &mut Vec<&'a Node>, documents: &'a [Node]) -> Result<IndexMap<usize, &'a Node>, Error> {
    let mut places = IndexMap::new();
    for (index, document) in documents.iter().enumerate().filter(|(_, document)| !is_blank(document)) {
        let found = find(slots, document, index)?;
        places.insert(found.unwrap_or(slots.len()), document);
        slots.extend(found.is_none().then_some(document));
    }
    Ok(places)
}

/// Lays one layer's documents over those of the layers beneath, keeping what stands for a deletion.
pub fn combine(lower: &mut Vec<Node>, higher: Vec<Node>) -> Result<(), Error> {
    for (index, document) in higher.into_iter().enumerate().filter(|(_, document)| !is_blank(document)) {
        match find(&lower.iter().collect::<Vec<_>>(), &document, index)? {
            Some(found) => lower[found] = lay("", &lower[found], &document),
            None => lower.push(document),
        }
    }
    Ok(())
}

fn lay(field: &str, lower: &Node, higher: &Node) -> Node {
    let merges =
        is_container(field, higher) && !is_deletion(lower) && lower.as_map().is_some() == higher.as_map().is_some();
    let children = |node| ListKey::of(field).children(node, &[Some(lower)]).filter(|_| merges);
    let (Some(below), Some(above)) = (children(lower), children(higher)) else { return higher.clone() };
    let [lower_order, higher_order]: [Order; 2] = [&below, &above].map(|side| side.keys().copied().collect());
    let is_ordered = lower.is_ordered() || higher.is_ordered();
    let keys = if is_ordered {
        order::insert(&order::permute(&lower_order, &higher_order), &higher_order)
    } else if higher.as_list().is_some() {
        order::insert(&lower_order, &higher_order)
    } else {
        &lower_order | &higher_order
    };
    let merged = keys.into_iter().filter_map(|key| match (below.get(&key), above.get(&key)) {
        (Some(lower), Some(higher)) => Some((key.0, lay(key.0, lower, higher))),
        (lower, higher) => Some((key.0, (*lower.or(higher)?).clone())),
    });
    collect(merged, higher, is_ordered)
}

fn is_blank(document: &Node) -> bool {
    document.as_map().is_some_and(|map| map.is_empty())
}

/// Documents match by kind and name, and without a kind by position.
fn find(documents: &[&Node], wanted: &Node, position: usize) -> Result<Option<usize>, Error> {
    const IDENTITY: [&str; 3] = ["kind", "metadata.name", "metadata.namespace"];
    let is_kindless = |document: &Node| document.get_str("kind").is_none();
    if is_kindless(wanted) || documents.get(position).is_some_and(|document| is_kindless(document)) {
        return Ok((position < documents.len()).then_some(position));
    }
    let fits = |document: &Node| {
        !is_kindless(document)
            && IDENTITY.iter().all(|field| {
                wanted.get_str(field).zip(document.get_str(field)).is_none_or(|(wanted, held)| wanted == held)
            })
    };
    let mut found = (0..documents.len()).filter(|&index| fits(documents[index]));
    match (found.next(), found.next()) {
        (_, Some(_)) => Err(wanted.origin.error("several documents of the file have this kind; add metadata.name")),
        (only, None) => Ok(only),
    }
}

fn is_deletion(node: &Node) -> bool {
    node.is_null() || node.get_str(PATCH) == Some("delete")
}

fn is_replacement(node: &Node) -> bool {
    node.get_str(PATCH) == Some("replace") || node.as_list().is_some_and(|items| items.iter().any(is_replace_marker))
}

/// Whether the wanted value of `field` names keys inside it, and is not one value as a whole.
fn is_container(field: &str, node: &Node) -> bool {
    let has_keyed_items = || ListKey::of(field).children(node, &[]).is_some_and(|items| !items.is_empty());
    !is_deletion(node) && !is_replacement(node) && (node.as_map().is_some() || has_keyed_items())
}

fn collect<'a>(entries: impl Iterator<Item = (&'a str, Node)>, like: &Node, is_ordered: bool) -> Node {
    if like.as_map().is_none() {
        return Node::list(entries.map(|(_, item)| item), &like.origin);
    }
    let map = Node::map(entries, &like.origin);
    if is_ordered { map.ordered() } else { map }
}

/// What a wanted value comes to where there is nothing to merge it into.
fn alone(field: &str, wanted: &Node) -> Option<Node> {
    if !is_container(field, wanted) && !is_replacement(wanted) {
        return (!is_deletion(wanted)).then(|| wanted.clone());
    }
    let entries = wanted.as_map().into_iter().flatten().map(|(key, node)| (key.as_str(), node));
    let items = wanted.as_list().into_iter().flatten().filter(|item| !is_replace_marker(item)).map(|item| ("", item));
    let named = entries.filter(|(key, _)| *key != PATCH || !is_replacement(wanted)).chain(items);
    let kept: Vec<_> = named.filter_map(|(key, node)| Some((key, alone(key, node)?))).collect();
    let only_deletes = kept.is_empty() && !is_blank(wanted) && !is_replacement(wanted);
    (!only_deletes).then(|| collect(kept.into_iter(), wanted, wanted.is_ordered()))
}

struct Walk {
    rules: Rules,
    path: Vec<String>,
    conflicts: Vec<String>,
}

impl Walk {
    /// `field` is the key that the value has in its map.
    fn value(&mut self, field: &str, sides: Sides) -> Option<Node> {
        let Sides { current, wanted, last, base } = sides;
        let Some(named) = wanted.or(last) else { return current.cloned() };
        let shape = |node: &Node| is_container(field, node).then(|| node.as_map().is_some());
        if wanted.zip(last).is_some_and(|(wanted, last)| shape(wanted) != shape(last)) {
            let undone = self.value(field, Sides { wanted: None, ..sides });
            return self.value(field, Sides { current: undone.as_ref(), last: None, ..sides });
        }
        let fits = |node: &Node| {
            node.as_map().is_some() == named.as_map().is_some() && ListKey::of(field).children(node, &[]).is_some()
        };
        // Where the file had one value, or an unnamed list, the agent put the whole container in its place.
        let took_over = wanted.is_none() && base.is_some_and(|base| !fits(base));
        if is_container(field, named) && !took_over && current.is_none_or(fits) {
            return self.container(ListKey::of(field), sides, named);
        }
        let is_ours = last.is_some_and(|last| alone(field, last).as_ref() == current);
        let Some(wanted) = wanted else {
            return if is_ours || self.rules.undoes_all { base } else { current }.cloned();
        };
        let target = alone(field, wanted);
        let is_unset = current.is_none_or(Node::is_null);
        let is_free = is_ours || (last.is_none() && (is_unset || (self.rules.trusts_base && current == base)));
        if target.as_ref() == current || (target.is_none() && is_container(field, wanted)) {
            return current.cloned();
        }
        if !is_free {
            self.conflict("");
        }
        if is_free || self.rules.overwrites { target } else { current.cloned() }
    }

    fn conflict(&mut self, detail: &str) {
        self.conflicts.push(self.path.concat().trim_start_matches('.').replace(":.", ": ") + detail);
    }

    fn container(&mut self, list_key: ListKey, sides: Sides, named: &Node) -> Option<Node> {
        let versions = [sides.current, sides.wanted, sides.last, sides.base];
        let children = versions.map(|side| list_key.children(side?, &[sides.base, sides.current]));
        let children: [Children; 4] = children.map(Option::unwrap_or_default);
        let [current, wanted, last, _] = &children;
        let is_list = named.as_list().is_some();
        let keys: IndexSet<_, RandomState> = current.keys().chain(wanted.keys()).chain(last.keys()).copied().collect();
        let mut entries = IndexMap::with_capacity_and_hasher(keys.len(), RandomState::default());
        for key in keys {
            let [current, wanted, last, base] = children.each_ref().map(|side| side.get(&key).copied());
            self.path.push(step(key, is_list));
            let mut value = self.value(if is_list { "" } else { key.0 }, Sides { current, wanted, last, base });
            self.path.pop();
            // An item that someone else has added to outlives the agent's part in it, and needs its key.
            if let (Some(item), Some(whole), None, true) = (&mut value, current, wanted.or(base), is_list) {
                list_key.restore(item, whole);
            }
            entries.extend(value.map(|value| (key, value)));
        }
        let is_ordered = versions.into_iter().flatten().any(Node::is_ordered);
        if is_list || is_ordered {
            let [current, wanted, last, base] =
                children.each_ref().map(|side| side.keys().copied().filter(|key| entries.contains_key(key)).collect());
            let orders = Orders { current, wanted, last, base };
            let (order, is_conflict) = if is_list { (orders.of_list(), false) } else { orders.of_map(self.rules) };
            if is_conflict {
                self.conflict(" (order)");
            }
            entries.sort_by_cached_key(|key, _| order.get_index_of(key));
        }
        let is_wanted_empty = sides.wanted.is_some() && wanted.is_empty();
        let stays_empty = is_wanted_empty || (sides.current.is_some() && sides.base.is_some());
        (stays_empty || !entries.is_empty())
            .then(|| collect(entries.into_iter().map(|(key, node)| (key.0, node)), named, is_ordered))
    }
}

/// How a conflict names a child. A key in parentheses is a format's own, and means nothing to a reader.
fn step((name, ..): Key, is_list: bool) -> String {
    if is_list {
        format!("[{name}]")
    } else if name.starts_with('(') {
        String::new()
    } else {
        format!(".{}", toml::key(name))
    }
}

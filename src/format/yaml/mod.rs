//! A document tree that remembers how each scalar was written and where.
//!
//! kubeadm's documents pass through the agent, so `1.10` must not become `1.1`, and errors need a line.

mod emit;
mod parse;
mod typed;

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::Value as Json;

pub use emit::{emit, emit_all, emit_flow, emit_json};
pub use parse::{LARGEST_FILE, parse};
pub use typed::{from_node, suggestion};

pub type Map = IndexMap<String, Node, foldhash::fast::RandomState>;

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub value: Value,
    pub origin: Origin,
    pub extent: Extent,
}

#[derive(Clone, Debug, Default)]
pub enum Value {
    #[default]
    Null,
    /// A number or a boolean, spelled as in its source.
    Literal(String),
    Text(String),
    List(Vec<Node>),
    Map(Box<Map>),
}

/// Where a value was written; for a value in a map, where its key was. Line 0 stands for no position.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin {
    pub file: Arc<str>,
    pub line: u32,
    pub column: u32,
}

/// The bytes of a value in its source, for editing the source in place.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    /// Where its key starts and ends; without a key, both are `start`.
    pub key: usize,
    pub key_end: usize,
    pub start: usize,
    pub end: usize,
    pub form: Form,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    #[default]
    Scalar,
    Block,
    Flow,
    Alias,
    /// Brought into its map by `<<`, so it has no bytes there.
    Inherited,
    /// A map whose order has meaning, as that of the mirrors in hosts.toml.
    Ordered,
}

/// A fault at a place in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub origin: Origin,
    pub message: String,
}

impl Origin {
    pub fn named(name: &str) -> Self {
        Self { file: name.into(), line: 0, column: 0 }
    }

    /// The position of a byte of `text`.
    pub fn of_byte(file: &str, text: &[u8], byte: usize) -> Self {
        let before = &text[..byte.min(text.len())];
        let lines = before.split(|&b| b == b'\n');
        let column = lines.clone().next_back().map_or(0, <[u8]>::len) + 1;
        Self { file: file.into(), line: lines.count() as u32, column: column as u32 }
    }

    pub fn error(&self, message: impl Into<String>) -> Error {
        Error { origin: self.clone(), message: message.into() }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => f.write_str(&self.file),
            line => write!(f, "{}:{line}:{}", self.file, self.column),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.origin, self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for crate::base::failure::Failure {
    fn from(error: Error) -> Self {
        Self::config(error.to_string())
    }
}

impl Node {
    pub fn new(value: Value, origin: &Origin) -> Self {
        Self { value, origin: origin.clone(), extent: Extent::default() }
    }

    pub fn text(text: impl Into<String>, origin: &Origin) -> Self {
        Self::new(Value::Text(text.into()), origin)
    }

    pub fn list(items: impl IntoIterator<Item = Node>, origin: &Origin) -> Self {
        Self::new(Value::List(items.into_iter().collect()), origin)
    }

    pub fn map<K: Into<String>>(entries: impl IntoIterator<Item = (K, Node)>, origin: &Origin) -> Self {
        Self::new(Value::Map(Box::new(entries.into_iter().map(|(key, node)| (key.into(), node)).collect())), origin)
    }

    pub fn ordered(mut self) -> Self {
        self.extent.form = Form::Ordered;
        self
    }

    pub fn is_ordered(&self) -> bool {
        self.extent.form == Form::Ordered
    }

    pub fn from_json(json: &Json, origin: &Origin) -> Self {
        match json {
            Json::Null => Self::new(Value::Null, origin),
            Json::String(text) => Self::text(text, origin),
            Json::Array(items) => Self::list(items.iter().map(|item| Self::from_json(item, origin)), origin),
            Json::Object(map) => Self::map(map.iter().map(|(key, item)| (key, Self::from_json(item, origin))), origin),
            literal => Self::new(Value::Literal(literal.to_string()), origin),
        }
    }

    pub fn to_json(&self) -> Json {
        match &self.value {
            Value::Null => Json::Null,
            Value::Literal(text) => literal(text).unwrap_or_else(|| text.as_str().into()),
            Value::Text(text) => text.as_str().into(),
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Map(map) => map.iter().map(|(key, node)| (key.clone(), node.to_json())).collect(),
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// Any scalar but null, as it was written.
    pub fn as_str(&self) -> Option<&str> {
        match &self.value {
            Value::Literal(text) | Value::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn as_list(&self) -> Option<&[Node]> {
        if let Value::List(items) = &self.value { Some(items) } else { None }
    }

    pub fn as_map(&self) -> Option<&Map> {
        if let Value::Map(map) = &self.value { Some(map) } else { None }
    }

    pub fn as_map_mut(&mut self) -> Option<&mut Map> {
        if let Value::Map(map) = &mut self.value { Some(map) } else { None }
    }

    /// Follows a dotted path. A null counts as absent.
    pub fn get(&self, path: &str) -> Option<&Node> {
        path.split('.').try_fold(self, |node, key| node.as_map()?.get(key)).filter(|node| !node.is_null())
    }

    /// An empty string counts as absent, as it does for kubeadm.
    pub fn get_str(&self, path: &str) -> Option<&str> {
        self.get(path)?.as_str().filter(|text| !text.is_empty())
    }

    pub fn items(&self, path: &str) -> &[Node] {
        self.get(path).and_then(Node::as_list).unwrap_or_default()
    }

    pub fn strings(&self, path: &str) -> Vec<String> {
        self.items(path).iter().filter_map(Node::as_str).map(str::to_owned).collect()
    }

    /// Sets a dotted path, making the maps on the way.
    pub fn set(&mut self, path: &str, node: Node) {
        if self.as_map().is_none() {
            *self = Self::new(Value::Map(Box::default()), &node.origin);
        }
        let Some(map) = self.as_map_mut() else { return };
        match path.split_once('.') {
            Some((key, rest)) => map.entry(key.to_owned()).or_default().set(rest, node),
            None => drop(map.insert(path.to_owned(), node)),
        }
    }

    pub fn take(&mut self, path: &str) -> Option<Node> {
        let map = self.as_map_mut()?;
        match path.split_once('.') {
            Some((key, rest)) => map.get_mut(key)?.take(rest),
            None => map.shift_remove(path),
        }
    }

    /// Calls `visit` with every scalar and empty collection, and its path like `a.b[0]`.
    pub fn leaves<'a>(&'a self, path: &str, visit: &mut impl FnMut(&str, &'a Node)) {
        self.walk(&mut path.to_owned(), visit);
    }

    fn walk<'a>(&'a self, path: &mut String, visit: &mut impl FnMut(&str, &'a Node)) {
        let own_length = path.len();
        match &self.value {
            Value::Map(map) if !map.is_empty() => map.iter().for_each(|(key, node)| {
                path.truncate(own_length);
                path.extend([".", key]);
                node.walk(path, visit);
            }),
            Value::List(items) if !items.is_empty() => items.iter().enumerate().for_each(|(index, node)| {
                path.truncate(own_length);
                path.extend(["[", &index.to_string(), "]"]);
                node.walk(path, visit);
            }),
            _ => visit(path, self),
        }
    }
}

/// Equal in meaning, whatever the spelling and position. The order of keys counts only in an ordered map.
impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        match (&self.value, &other.value) {
            (Value::Null, Value::Null) => true,
            (Value::Text(a), Value::Text(b)) => a == b,
            (Value::Literal(a), Value::Literal(b)) => {
                a == b || literal(a).is_some_and(|a| !a.is_f64() && Some(a) == literal(b))
            }
            (Value::List(a), Value::List(b)) => a == b,
            (Value::Map(a), Value::Map(b)) if self.is_ordered() || other.is_ordered() => a.iter().eq(b.iter()),
            (Value::Map(a), Value::Map(b)) => a == b,
            _ => false,
        }
    }
}

/// The boolean or number that Go's YAML 1.1 reader sees in an unquoted scalar, if it sees one.
fn literal(text: &str) -> Option<Json> {
    match text {
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => return Some(true.into()),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            return Some(false.into());
        }
        _ if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) => return None,
        _ => {}
    }
    let plain = text.replace('_', "").to_ascii_lowercase();
    let (sign, digits) =
        plain.strip_prefix('-').map_or((1, plain.strip_prefix('+').unwrap_or(&plain)), |rest| (-1, rest));
    let (radix, integer) = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)]
        .iter()
        .find_map(|(prefix, radix)| Some((*radix, digits.strip_prefix(prefix).filter(|rest| !rest.is_empty())?)))
        .unwrap_or((10, digits));
    if let Some(number) = i64::from_str_radix(integer, radix).ok().filter(|_| !integer.starts_with(['+', '-'])) {
        return Some((sign * number).into());
    }
    let is_float = digits.starts_with(|c: char| c.is_ascii_digit() || c == '.') && plain.parse::<f64>().is_ok();
    (is_float || matches!(digits, ".inf" | ".nan")).then(|| plain.parse::<f64>().unwrap_or(f64::NAN).into())
}

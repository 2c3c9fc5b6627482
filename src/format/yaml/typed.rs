//! Lets serde read a tree, so that typed fields get the text as written and errors get a position.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, IntoDeserializer, Unexpected, Visitor};

use super::{Error, Node, Origin, Value};

pub fn from_node<T: DeserializeOwned>(node: &Node) -> Result<T, Error> {
    T::deserialize(node).map_err(|error| place(error, &node.origin))
}

/// The known name that `name` is probably a misspelling of.
pub fn suggestion<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let tolerance = if name.len() < 6 { 1 } else { 2 };
    let name = name.to_lowercase();
    // An edit changes the length by one at most, and brings one letter and takes one. That is much quicker to test.
    let letters = |word: &str| word.bytes().fold(0u32, |set, byte| set | 1 << (byte % 32));
    let own = letters(&name);
    let comparable = known.into_iter().filter(|known| {
        known.len().abs_diff(name.len()) <= tolerance && (own ^ letters(known)).count_ones() as usize <= 2 * tolerance
    });
    let distances = comparable.map(|known| (strsim::osa_distance(&name, &known.to_lowercase()), known));
    distances.min().filter(|(distance, _)| *distance <= tolerance).map(|(_, known)| known)
}

fn place(error: Error, origin: &Origin) -> Error {
    if error.origin.file.is_empty() { origin.error(error.message) } else { error }
}

fn unknown(what: &str, name: &str, known: &[&str]) -> Error {
    de::Error::custom(match suggestion(name, known.iter().copied()) {
        Some(meant) => format!("unknown {what} {name:?}; did you mean {meant:?}?"),
        None => format!("unknown {what} {name:?}; expected one of {}", known.join(", ")),
    })
}

/// An error that arises while an entry is read belongs to that entry's line.
fn read_map<'a, 'de, V: Visitor<'de>>(
    mut entries: impl Iterator<Item = (&'a String, &'a Node)>,
    origin: &'a Origin,
    visitor: V,
) -> Result<V::Value, Error> {
    let mut reading = origin;
    let tracked = std::iter::from_fn(|| {
        let entry = entries.next();
        reading = entry.map_or(origin, |(_, node)| &node.origin);
        entry.map(|(key, node)| (key.as_str(), node))
    });
    let result = visitor.visit_map(MapDeserializer::new(tracked));
    result.map_err(|error| place(error, reading))
}

impl de::Error for Error {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Origin::default().error(message.to_string())
    }

    /// Unlike serde's own, this does not quote the value, which may be a secret.
    fn invalid_type(_: Unexpected, expected: &dyn de::Expected) -> Self {
        let expected = expected.to_string().replace("a sequence", "a list");
        Self::custom(format!("expected {}", if expected.starts_with("struct") { "a map" } else { &expected }))
    }

    fn unknown_field(field: &str, expected: &'static [&'static str]) -> Self {
        unknown("field", field, expected)
    }

    fn unknown_variant(variant: &str, expected: &'static [&'static str]) -> Self {
        unknown("value", variant, expected)
    }
}

impl<'de> IntoDeserializer<'de, Error> for &Node {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> de::Deserializer<'de> for &Node {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match &self.value {
            Value::Null => visitor.visit_unit(),
            Value::Text(text) => visitor.visit_str(text),
            Value::Literal(_) => self.to_json().deserialize_any(visitor).map_err(de::Error::custom),
            Value::List(items) => visitor.visit_seq(SeqDeserializer::new(items.iter())),
            Value::Map(map) => read_map(map.iter(), &self.origin, visitor),
        }
        .map_err(|error| place(error, &self.origin))
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.as_str() {
            Some(text) => visitor.visit_str(text),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        visitor.visit_enum(self.as_str().unwrap_or_default().into_deserializer())
    }

    /// A null field takes its default. A list is refused, where serde would fill the fields by position.
    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, fields: &[&str], visitor: V) -> Result<V::Value, Error> {
        let map = self.as_map().ok_or_else(|| self.origin.error("expected a map"))?;
        let given = map.iter().filter(|(key, node)| !node.is_null() || !fields.contains(&key.as_str()));
        read_map(given, &self.origin, visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct seq tuple
        tuple_struct map identifier ignored_any
    }
}

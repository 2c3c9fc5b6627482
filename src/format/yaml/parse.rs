//! Builds trees from the YAML parser's events, within limits.

use std::collections::HashMap;
use std::sync::Arc;

use granit_parser::{Event, Marker, Parser, ScalarStyle, Span, StrInput, StructureStyle, Tag};

use super::{Error, Extent, Form, Map, Node, Origin, Value, literal};

pub const LARGEST_FILE: usize = 8 << 20;
const DEEPEST_NESTING: usize = 64;
/// What anchors and aliases may copy in all, in bytes of memory.
const ALIAS_BUDGET: usize = 32 << 20;
const BYTES_PER_NODE: usize = 300;

/// Reads the documents of a YAML or JSON text, leaving out the empty ones.
pub fn parse(file: &str, text: &str) -> Result<Vec<Node>, Error> {
    let mut reader =
        Reader { parser: Parser::new_from_str(text), text, file: file.into(), anchors: HashMap::new(), copied: 0 };
    let mut documents = Vec::new();
    loop {
        match reader.next()? {
            (Event::StreamEnd { .. }, _) => return Ok(documents),
            (event, span) if event.is_node() => {
                documents.extend(Some(reader.node(event, span, 0)?).filter(|node| !node.is_null()))
            }
            _ => {}
        }
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    text: &'a str,
    file: Arc<str>,
    anchors: HashMap<usize, Node>,
    copied: usize,
}

impl<'a> Reader<'a> {
    fn origin(&self, marker: &Marker) -> Origin {
        Origin { file: self.file.clone(), line: marker.line() as u32, column: marker.col() as u32 + 1 }
    }

    fn next(&mut self) -> Result<(Event<'a>, Span), Error> {
        match self.parser.next() {
            Some(event) => event.map_err(|error| {
                // Text that was pasted from a web page looks right, and is not.
                let mut near =
                    self.text.lines().take(error.marker().line()).skip(error.marker().line().saturating_sub(2));
                let cause = if near.any(|line| line.contains('\u{a0}')) {
                    "; there is a no-break space on this line or the one before"
                } else {
                    ""
                };
                self.origin(error.marker()).error(error.info() + cause)
            }),
            None => Err(Origin::named(&self.file).error("the text ends early")),
        }
    }

    fn node(&mut self, event: Event<'a>, span: Span, depth: usize) -> Result<Node, Error> {
        let origin = self.origin(&span.start);
        if depth > DEEPEST_NESTING {
            return Err(too_deep(&origin));
        }
        if event.tag().is_some_and(|tag| tag.core_suffix().is_none()) {
            return Err(origin.error("tags are not supported; quote a value that starts with !"));
        }
        let bytes = span.byte_range().unwrap_or_default();
        let mut extent =
            Extent { key: bytes.start, key_end: bytes.start, start: bytes.start, end: bytes.end, form: Form::Scalar };
        let anchor = event.anchor_id();
        let value = match event {
            Event::Scalar { value, style, tag, .. } => {
                extent.end = bytes.start + self.text[bytes].trim_end().len();
                scalar(value.into_owned(), style, tag.as_deref())
            }
            Event::SequenceStart { style, .. } => {
                let mut items = Vec::new();
                self.children(style, &mut extent, |reader, event, span| {
                    items.push(reader.node(event, span, depth + 1)?);
                    Ok(items[items.len() - 1].extent.end)
                })?;
                Value::List(items)
            }
            Event::MappingStart { style, .. } => Value::Map(Box::new(self.map(style, &mut extent, depth)?)),
            Event::Alias { anchor_id, .. } => {
                extent.form = Form::Alias;
                let anchored =
                    self.anchors.get(&anchor_id).ok_or_else(|| origin.error("an alias inside its own anchor"))?;
                charge(&mut self.copied, anchored, depth, &origin)?;
                anchored.value.clone()
            }
            _ => return Err(origin.error("expected a value")),
        };
        let node = Node { value, origin, extent };
        if let Some(anchor) = anchor {
            charge(&mut self.copied, &node, depth, &node.origin)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    /// Feeds a collection's events to `child`, which says where that child ends.
    fn children(
        &mut self,
        style: StructureStyle,
        extent: &mut Extent,
        mut child: impl FnMut(&mut Self, Event<'a>, Span) -> Result<usize, Error>,
    ) -> Result<(), Error> {
        extent.form = if style == StructureStyle::Flow { Form::Flow } else { Form::Block };
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. } | Event::MappingEnd { .. }, span) => {
                    let closer = span.start.byte_offset().unwrap_or_default();
                    if extent.form == Form::Flow && self.text[closer..].starts_with(['}', ']']) {
                        extent.end = closer + 1;
                    }
                    return Ok(());
                }
                (event, span) => extent.end = child(self, event, span)?,
            }
        }
    }

    fn map(&mut self, style: StructureStyle, extent: &mut Extent, depth: usize) -> Result<Map, Error> {
        let (mut map, mut inherited) = (Map::default(), Vec::new());
        self.children(style, extent, |reader, event, span| {
            let is_merge = matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            let spelled = event.scalar().map(|(text, _)| text.to_owned());
            let key = reader.node(event, span, depth + 1)?;
            let name = spelled.or_else(|| key.as_str().map(str::to_owned)).ok_or_else(|| {
                key.origin.error("a key must be text; if this is a {{ template }} placeholder, it was never filled in")
            })?;
            let (event, span) = reader.next()?;
            let is_missing = matches!(event.scalar(), Some((text, ScalarStyle::Plain { .. })) if text.is_empty() || (text == "~" && span.slice(reader.text) != Some("~")));
            let mut node = reader.node(event, span, depth + 1)?;
            if is_missing {
                let after = &reader.text[key.extent.end..];
                let colon = after.trim_start_matches([' ', '\t']).strip_prefix(':').unwrap_or(after);
                node.extent.start = reader.text.len() - colon.len();
                node.extent.end = node.extent.start;
            }
            (node.origin, node.extent.key, node.extent.key_end) = (key.origin.clone(), key.extent.start, key.extent.end);
            let end = node.extent.end;
            if is_merge {
                inherited.push(node);
            } else if let (at, Some(first)) = map.insert_full(name, node) {
                let name = &map.keys()[at];
                return Err(key.origin.error(format!("duplicate key {name:?}, first on line {}; keep one", first.origin.line)));
            }
            Ok(end)
        })?;
        for parent in inherited.iter().flat_map(|node| node.as_list().unwrap_or(std::slice::from_ref(node))) {
            for (key, node) in parent.as_map().ok_or_else(|| parent.origin.error("<< needs a map or a list of maps"))? {
                let extent = Extent { form: Form::Inherited, ..node.extent };
                map.entry(key.clone()).or_insert_with(|| Node { extent, ..node.clone() });
            }
        }
        map.shrink_to_fit();
        Ok(map)
    }
}

fn scalar(text: String, style: ScalarStyle, tag: Option<&Tag>) -> Value {
    let is_typed = match tag.and_then(Tag::core_suffix) {
        Some(suffix) => suffix != "str",
        None => matches!(style, ScalarStyle::Plain { .. }),
    };
    match text.as_str() {
        "" | "~" | "null" | "Null" | "NULL" if is_typed => Value::Null,
        _ if is_typed && literal(&text).is_some() => Value::Literal(text),
        _ => Value::Text(text),
    }
}

fn too_deep(origin: &Origin) -> Error {
    origin.error(format!("nested deeper than the limit of {DEEPEST_NESTING} levels"))
}

/// Counts a copy of `node` against the budget before it is made.
fn charge(copied: &mut usize, node: &Node, depth: usize, at: &Origin) -> Result<(), Error> {
    *copied += BYTES_PER_NODE + node.as_str().map_or(0, str::len);
    if *copied > ALIAS_BUDGET {
        return Err(at.error(format!("anchors and aliases expand past the limit of {} MiB", ALIAS_BUDGET >> 20)));
    }
    match &node.value {
        _ if depth > DEEPEST_NESTING => Err(too_deep(at)),
        Value::List(items) => items.iter().try_for_each(|item| charge(copied, item, depth + 1, at)),
        Value::Map(map) => map.iter().try_for_each(|(key, item)| {
            *copied += key.len();
            charge(copied, item, depth + 1, at)
        }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn error(text: &str) -> String {
        parse("f", text).unwrap_err().to_string()
    }

    #[test]
    fn scalars_keep_their_spelling_and_gos_meaning() {
        let document = &parse("f", "{a: 1.10, b: 0755, c: no, d: '1', e: 1_000, f: 12:30, g: !!str 5}").unwrap()[0];
        assert_eq!(["a", "b", "c"].map(|key| document.get_str(key).unwrap()), ["1.10", "0755", "no"]);
        assert_eq!(
            document.to_json(),
            json!({"a": 1.1, "b": 493, "c": false, "d": "1", "e": 1000, "f": "12:30", "g": "5"})
        );
    }

    #[test]
    fn anchors_and_merge_keys_apply() {
        let documents = parse("f", "---\n# none\n---\na: &x {k: 1, l: 2}\nb: {<<: *x, l: 3}\n---\n").unwrap();
        assert_eq!(documents.len(), 1);
        assert_eq!(documents[0].get("b").unwrap().to_json(), json!({"l": 3, "k": 1}));
    }

    #[test]
    fn faults_have_a_position() {
        assert_eq!(error("a: 1\nb: 2\na: 3"), "f:3:1: duplicate key \"a\", first on line 1; keep one");
        assert!(error("a: [1\nb: 2").starts_with("f:"));
        assert!(error("a:\u{a0}1\nb: 2").contains("no-break space"));
        assert!(error("a: {{ name }}").contains("placeholder"));
        assert!(error("a: !vault x").ends_with("starts with !"));
    }

    #[test]
    fn bombs_are_refused() {
        let levels = (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(",")));
        assert!(error(&format!("a0: &a0 x\n{}", levels.collect::<String>())).contains("expand past"));
        assert!(error(&format!("{}{}", "[".repeat(100), "]".repeat(100))).contains("nested deeper"));
        let chain = (1..100).map(|n| format!("a{n}: &a{n} [*a{}]\n", n - 1));
        assert!(error(&format!("a0: &a0 x\n{}", chain.collect::<String>())).contains("nested deeper"));
    }
}

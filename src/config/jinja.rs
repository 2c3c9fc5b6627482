//! Tells the expressions that are left to cloud-init from the text around them, which Jinja must not touch.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

pub const HEADER: &str = "## template: jinja";

/// Only what starts with one of cloud-init's variables counts, so Go templates and shell's `${#a}` stay text.
/// A backslash would be one that YAML's quoting has put there.
static EXPRESSION: LazyLock<Regex> = LazyLock::new(|| {
    let variables = "ds|v1|local_hostname|instance_id|region|availability_zone|cloud_name";
    Regex::new(&format!(r"\{{\{{ *(?:{variables})\b[^{{}}\\\n]*\}}\}}")).expect("a valid pattern")
});

pub fn has_header(text: &str) -> bool {
    let mut lines = text.trim_start_matches('\u{feff}').lines();
    let first_line = lines.find(|line| !["", "---"].contains(&line.trim())).unwrap_or_default();
    first_line.replace(char::is_whitespace, "").eq_ignore_ascii_case(&HEADER.replace(' ', ""))
}

pub fn count_expressions(text: &str) -> usize {
    EXPRESSION.find_iter(text).count()
}

/// The text as it might be on a node, so that the rest of it can be checked.
pub fn with_stand_ins(text: &str) -> String {
    let mut number = 0;
    let fill = |line: &str| {
        let stand_in = |found: &Captures| {
            number += 1;
            let before = &line[..found.get(0).map_or(0, |whole| whole.start())];
            let field = before.trim_end_matches([' ', '"', '\'', '[']).to_lowercase();
            if field.ends_with("token:") {
                "000000.0000000000000000".to_owned()
            } else if field.ends_with("certificatekey:") || field.ends_with("sha256:") {
                "f".repeat(64)
            } else if field.ends_with("cacerthashes:") {
                format!("sha256:{}", "f".repeat(64))
            } else if field.ends_with("endpoint:") && !line[before.len()..].contains("}}:") {
                "stand-in:6443".to_owned()
            } else {
                // A number passes for a name too.
                number.to_string()
            }
        };
        EXPRESSION.replace_all(line, stand_in).into_owned()
    };
    text.split_inclusive('\n').map(fill).collect()
}

/// A template that gives this very text.
pub fn escape(text: &str) -> String {
    let mut template = String::new();
    for (at, character) in text.char_indices() {
        // After the last character an expression may follow.
        if character == '{' && text[at + 1..].chars().next().is_none_or(|next| "{%#".contains(next)) {
            template += "{{ '{' }}";
        } else {
            template.push(character);
        }
    }
    template
}

/// A template that gives this text with its expressions filled in.
pub fn escape_around_expressions(text: &str) -> String {
    let expressions = EXPRESSION.find_iter(text).map(|found| found.as_str()).chain([""]);
    EXPRESSION.split(text).zip(expressions).map(|(plain, expression)| escape(plain) + expression).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_may_have_any_blanks() {
        assert_eq!(["##template:jinja\t\r\n", "a: 1\n## template: jinja"].map(has_header), [true, false]);
    }

    #[test]
    fn only_cloud_inits_variables_are_left_to_it() {
        for (text, template) in [
            ("{{ v1.region }}{{ds.a[\"b\"] | lower}}", "{{ v1.region }}{{ds.a[\"b\"] | lower}}"),
            ("{{ .Cidr }} {{ dsn }}", "{{ '{' }}{ .Cidr }} {{ '{' }}{ dsn }}"),
            ("${#a} {% b %} {a: {b}}", "${{ '{' }}#a} {{ '{' }}% b %} {a: {b}}"),
            ("{{{ region }}: a}", "{{ '{' }}{{ region }}: a}"),
        ] {
            assert_eq!(escape_around_expressions(text), template);
        }
    }
}

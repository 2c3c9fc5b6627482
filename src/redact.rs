//! Takes secrets out of text: by their shape, and by value for those that the agent was handed.

use std::sync::{LazyLock, PoisonError, RwLock};

use regex_lite::Regex;

pub const HIDDEN: &str = "REDACTED";

/// Shorter values would match ordinary words.
const SHORTEST_SECRET: usize = 6;

static KNOWN: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// Each pattern keeps its groups `before` and `after`. `needs` is a cheap test that spares most text the regex.
struct Shape {
    needs: fn(&str) -> bool,
    pattern: LazyLock<Regex>,
}

macro_rules! shape {
    ($needs:expr, $pattern:literal) => {
        Shape { needs: $needs, pattern: LazyLock::new(|| Regex::new($pattern).expect("a valid pattern")) }
    };
}

static SHAPES: [Shape; 7] = [
    shape!(
        |t| t.contains("PRIVATE KEY"),
        r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*PRIVATE KEY-----|$)"
    ),
    // PEM in base64, as kubeconfigs hold it.
    shape!(|t| t.contains("LS0tLS1CRUdJTi"), r"LS0tLS1CRUdJTi[A-Za-z0-9+/=]*"),
    shape!(|t| has_run(t, 16), r"(?<before>[a-z0-9]{6}\.)[a-z0-9]{16}\b"),
    // A certificate key. A digest has its algorithm and a colon in front, a container ID a slash.
    shape!(|t| has_run(t, 64), r#"(?<before>(^|[\s="'\[,]|[Kk]ey:))[0-9a-fA-F]{64}\b"#),
    shape!(|t| t.contains('@'), r"(?<before>(://|(?i:_proxy)=)[^/:@\s]*:)[^\s/]*(?<after>@)"),
    shape!(|t| t.contains("earer "), r"(?<before>[Bb]earer )[A-Za-z0-9._~+/=-]{16,}"),
    shape!(|t| t.contains("token-secret"), r#"(?<before>token-secret\\?"?: ?\\?"?)[A-Za-z0-9+/=]+"#),
];

fn has_run(text: &str, length: usize) -> bool {
    text.as_bytes().split(|byte| !byte.is_ascii_alphanumeric()).any(|run| run.len() >= length)
}

/// From now on this process hides `secret` wherever it appears, whatever its shape.
pub fn remember(secret: &str) {
    let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
    if secret.len() >= SHORTEST_SECRET && !known.iter().any(|other| other == secret) {
        known.push(secret.to_owned());
    }
}

/// A bootstrap token keeps its ID, which is public and tells the operator which token is meant.
pub fn redact(text: &str) -> String {
    let mut text = text.to_owned();
    for shape in &SHAPES {
        if (shape.needs)(&text) {
            text = shape.pattern.replace_all(&text, format!("${{before}}{HIDDEN}${{after}}")).into_owned();
        }
    }
    let known = KNOWN.read().unwrap_or_else(PoisonError::into_inner);
    known.iter().fold(text, |text, secret| if text.contains(secret) { text.replace(secret, HIDDEN) } else { text })
}

/// Redacts a program's output line by line, where one secret may span several lines.
#[derive(Default)]
pub struct Lines {
    in_private_key: bool,
}

impl Lines {
    /// Gives nothing for a line that is all secret.
    pub fn redact(&mut self, line: &str) -> Option<String> {
        let hidden = self.in_private_key;
        if line.contains("PRIVATE KEY-----") {
            self.in_private_key = line.rfind("-----BEGIN") > line.rfind("-----END");
        } else if hidden && !line.trim_end().rsplit(' ').next().is_some_and(is_base64) {
            // A key that was cut short must not swallow the error that follows it.
            self.in_private_key = false;
            return Some(redact(line));
        }
        (!hidden && !is_hex_dump(line)).then(|| redact(line))
    }
}

fn is_base64(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte))
}

/// From `-v=8` kubeadm dumps request bodies 16 bytes to a line, which splits the Secrets in them.
fn is_hex_dump(line: &str) -> bool {
    let line = line.trim();
    line.ends_with('|')
        && line.split_once("  ").is_some_and(|(at, _)| at.len() == 8 && u32::from_str_radix(at, 16).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_go_and_their_surroundings_stay() {
        let key = "ab".repeat(32);
        for (text, expected) in [
            ("--token abcdef.0123456789abcdef \\".to_owned(), "--token abcdef.REDACTED \\".to_owned()),
            (format!("--certificate-key {key}"), "--certificate-key REDACTED".into()),
            (format!("CertificateKey:{key}}}"), "CertificateKey:REDACTED}".into()),
            (key.clone(), "REDACTED".into()),
            (format!("sha256:{key}"), format!("sha256:{key}")),
            ("via http://me:p@ss@proxy:3128/x".into(), "via http://me:REDACTED@proxy:3128/x".into()),
            ("HTTPS_PROXY=me:pass@proxy:3128".into(), "HTTPS_PROXY=me:REDACTED@proxy:3128".into()),
            (r#"{"token-secret":"MDEyMw==","a":1}"#.into(), r#"{"token-secret":"REDACTED","a":1}"#.into()),
            ("a -----BEGIN EC PRIVATE KEY-----\nMH\n-----END EC PRIVATE KEY----- b".into(), "a REDACTED b".into()),
            ("client-key-data: LS0tLS1CRUdJTiBSU0Eg".into(), "client-key-data: REDACTED".into()),
        ] {
            assert_eq!(redact(&text), expected);
        }
    }

    #[test]
    fn a_remembered_secret_goes_whatever_its_shape() {
        remember("correct horse");
        assert_eq!(redact("said correct horse twice"), "said REDACTED twice");
    }

    #[test]
    fn secrets_that_span_lines_go() {
        let output = "a\n-----BEGIN PRIVATE KEY-----\nMIIE\nQQ==\n-----END PRIVATE KEY-----\n\
                      \t00000010  30 31 32 33  |0123|\n-----BEGIN PRIVATE KEY-----\nMIIE\nerror: no such file.";
        let mut lines = Lines::default();
        let shown: Vec<_> = output.lines().filter_map(|line| lines.redact(line)).collect();
        assert_eq!(shown, ["a", "REDACTED", "REDACTED", "error: no such file."]);
    }
}

//! Takes secrets out of foreign text: by their shape, and by value for those that the agent was handed.

use std::sync::{LazyLock, PoisonError, RwLock};

use regex_lite::{Captures, Regex};

use crate::base::secret::{HIDDEN, Secret, UrlParts, names_a_secret};

/// Shorter values would match ordinary words.
const SHORTEST_SECRET: usize = 6;
/// Those of Kubernetes' clients, which their errors quote.
const PUBLIC_QUERY_KEYS: [&str; 9] = [
    "allowWatchBookmarks",
    "fieldSelector",
    "labelSelector",
    "limit",
    "resourceVersion",
    "sha256",
    "timeout",
    "timeoutSeconds",
    "watch",
];

static KNOWN: RwLock<Vec<Secret>> = RwLock::new(Vec::new());

struct Shape {
    /// A cheap test that spares most text the regex.
    may_be_in: fn(&str) -> bool,
    pattern: LazyLock<Regex>,
    /// What takes the place of a match in a text.
    replacement: fn(&str, &Captures) -> String,
}

macro_rules! shape {
    ($may_be_in:expr, $pattern:literal, $replacement:expr) => {
        Shape {
            may_be_in: $may_be_in,
            pattern: LazyLock::new(|| Regex::new($pattern).expect("a valid pattern")),
            replacement: $replacement,
        }
    };
}

static SHAPES: [Shape; 8] = [
    shape!(
        |t| t.contains("PRIVATE KEY"),
        r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*PRIVATE KEY-----|$)",
        hide
    ),
    // PEM in base64, as kubeconfigs hold it.
    shape!(|t| t.contains("LS0tLS1CRUdJTi"), r"LS0tLS1CRUdJTi[A-Za-z0-9+/=]*", hide),
    shape!(|t| t.contains("://") && t.contains(['@', '?']), r#"://[^\s"<>`]+"#, hide_in_url),
    shape!(
        |t| t.contains('@') && t.to_ascii_lowercase().contains("_proxy="),
        r#"(?<before>(?i:_proxy)=["']?)[^/:@\s]*:[^\s/]*(?<after>@)"#,
        hide
    ),
    shape!(|t| has_run(t, 16), r"(?<before>[a-z0-9]{6}\.)[a-z0-9]{16}\b", hide_token),
    // A certificate key. A digest has its algorithm and a colon in front, a container ID a slash.
    shape!(|t| has_run(t, 64), r#"(?<before>(^|[\s="'\[,]|[Kk]ey:))[0-9a-fA-F]{64}\b"#, hide),
    shape!(
        |t| t.contains("earer ") || t.contains("Basic "),
        r#"(?<before>[Bb]earer |ation\W{1,6}Basic )[A-Za-z0-9._~+/=-]{12,}"#,
        hide
    ),
    shape!(|t| t.contains("token-secret"), r#"(?<before>token-secret\\?"?: ?\\?"?)[A-Za-z0-9+/=]+"#, hide),
];

/// Keeps the groups `before` and `after`.
fn hide(_: &str, found: &Captures) -> String {
    let [before, after] = ["before", "after"].map(|name| found.name(name).map_or("", |group| group.as_str()));
    format!("{before}{HIDDEN}{after}")
}

/// Two labels of a host name can have a token's shape.
fn hide_token(text: &str, found: &Captures) -> String {
    let range = found.get(0).map_or(0..0, |whole| whole.range());
    let (before, after) = (&text[..range.start], &text[range.end..]);
    let is_name = |c: char| c.is_ascii_alphanumeric();
    // In quoted text a line starts after `\n`, and in a query a value after `%3D`.
    let follows_escape = before.ends_with("\\n") || before.ends_with("\\t") || before.ends_with("%3D");
    let name_starts_earlier = before.ends_with(is_name) && !follows_escape
        || before.strip_suffix('.').is_some_and(|rest| rest.ends_with(is_name))
        || before.ends_with("//")
        || before.ends_with('@');
    let name_goes_on = after.strip_prefix(['.', '-', '/']).is_some_and(|rest| rest.starts_with(is_name))
        || after.strip_prefix(':').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    if name_starts_earlier || name_goes_on { found[0].to_owned() } else { hide(text, found) }
}

fn hide_in_url(_: &str, found: &Captures) -> String {
    let url = found[0].trim_end_matches(['\\', '\'', ':', ',', '.', ';', ')', ']', '}']);
    // One word may hold a list of URLs.
    let shown = url.split("://").skip(1).map(|rest| {
        let whole = format!("://{rest}");
        let UrlParts { user_info, host_and_path, query, .. } = UrlParts::of(&whole);
        let is_public = |pair: &str| pair.split_once('=').is_some_and(|(key, _)| PUBLIC_QUERY_KEYS.contains(&key));
        let user_info = if user_info.is_empty() { String::new() } else { format!("{HIDDEN}@") };
        if query.split(['?', '&', '#']).all(|pair| pair.is_empty() || is_public(pair)) {
            (format!("://{user_info}{host_and_path}{query}"), false)
        } else {
            (format!("://{user_info}{host_and_path}?{HIDDEN}"), true)
        }
    });
    let mut out = String::new();
    for (text, hides_the_rest) in shown {
        out += &text;
        if hides_the_rest {
            break;
        }
    }
    out + &found[0][url.len()..]
}

fn has_run(text: &str, length: usize) -> bool {
    text.as_bytes().split(|byte| !byte.is_ascii_alphanumeric()).any(|run| run.len() >= length)
}

/// From now on this process hides `secret` wherever it appears, whatever its shape. A bootstrap token keeps its ID,
/// which is public and tells the operator which token is meant.
pub fn remember(secret: &Secret) {
    let secret = Secret::new(secret.private_part());
    let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
    if secret.expose().len() >= SHORTEST_SECRET && !known.contains(&secret) {
        // Longest first, since one may hold another.
        let place = known.partition_point(|other| other.expose().len() > secret.expose().len());
        known.insert(place, secret);
    }
}

pub fn redact(text: &str) -> String {
    let mut text = text.to_owned();
    for secret in KNOWN.read().unwrap_or_else(PoisonError::into_inner).iter().map(Secret::expose) {
        if text.contains(secret) {
            text = text.replace(secret, HIDDEN);
        }
    }
    for shape in &SHAPES {
        if (shape.may_be_in)(&text) {
            text = shape.pattern.replace_all(&text, |found: &Captures| (shape.replacement)(&text, found)).into_owned();
        }
    }
    text
}

/// The values that a command line or a file's line gives under a secret's name, or in a URL.
pub fn secrets_in(line: &str) -> Vec<Secret> {
    let words = line.split(|c: char| c.is_whitespace() || "\"'".contains(c)).filter(|word| !word.is_empty());
    let mut secrets = Vec::new();
    let (mut next_is_secret, mut next_is_login) = (false, false);
    for word in words.filter(|word| !["=", ":", "[", "\\", "Basic", "Bearer", "token"].contains(word)) {
        if word.contains("://") {
            secrets.extend(UrlParts::of(&word[word.find("://").unwrap_or(0)..]).secrets());
        } else if (next_is_secret && !word.starts_with('-')) || (next_is_login && word.contains(':')) {
            secrets.push(Secret::new(word));
            secrets.extend(word.split_once(':').map(|(_, password)| Secret::new(password)));
        }
        let (name, value) = word.split_once(['=', ':']).unwrap_or((word, ""));
        let is_assignment = name.len() < word.len() || name.starts_with('-');
        let is_secret = is_assignment && names_a_secret(name);
        secrets.extend(Some(value).filter(|value| is_secret && !value.is_empty()).map(Secret::new));
        next_is_secret = is_secret && value.is_empty();
        next_is_login = ["-u", "--user", "--proxy-user"].contains(&word);
    }
    secrets.retain(|secret| !secret.expose().starts_with(['/', '$']));
    secrets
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
            ("via http://me:p@ss@proxy:3128/x".into(), "via http://REDACTED@proxy:3128/x".into()),
            ("HTTPS_PROXY=me:pass@proxy:3128".into(), "HTTPS_PROXY=REDACTED@proxy:3128".into()),
            (r#"Get "https://h/k?X-Sig=a&b": EOF"#.into(), r#"Get "https://h/k?REDACTED": EOF"#.into()),
            ("https://h/k?next=https://i/j&sig=a: EOF".into(), "https://h/k?REDACTED: EOF".into()),
            ("--a=https://t@h:1,https://u:p@i:1".into(), "--a=https://REDACTED@h:1,https://REDACTED@i:1".into()),
            (r"a:\nabcdef.0123456789abcdef.".into(), r"a:\nabcdef.REDACTED.".into()),
            ("Authorization: Basic bWU6cGFzc3dvcmQ=".into(), "Authorization: Basic REDACTED".into()),
            (r#"{"token-secret":"MDEyMw==","a":1}"#.into(), r#"{"token-secret":"REDACTED","a":1}"#.into()),
            ("a -----BEGIN EC PRIVATE KEY-----\nMH\n-----END EC PRIVATE KEY----- b".into(), "a REDACTED b".into()),
            ("client-key-data: LS0tLS1CRUdJTiBSU0Eg".into(), "client-key-data: REDACTED".into()),
        ] {
            assert_eq!(redact(&text), expected);
        }
    }

    #[test]
    fn host_names_and_kubernetes_queries_stay() {
        for text in [
            "registry.k8sprodcluster01",
            "mirror.k8sprodcluster01.example",
            "a.mirror.k8sprodcluster01",
            "https://mirror.k8sprodcluster01",
            "mirror.k8sprodcluster01:5000 mirror.k8sprodcluster01/pause",
            r#"Get "https://10.0.0.1:6443/api/v1/nodes/a?timeout=10s": EOF"#,
        ] {
            assert_eq!(redact(text), text);
        }
    }

    #[test]
    fn a_command_line_gives_its_secrets() {
        let line = "curl -u me:one --password=two --token three -H 'Authorization: Basic four' --token-file /t \
                    https://h/?sig=five --secret /path API_KEY=six --verbose plain -u kubelet";
        let secrets = secrets_in(line);
        let mut secrets: Vec<_> = secrets.iter().map(Secret::expose).collect();
        secrets.dedup();
        assert_eq!(secrets, ["me:one", "one", "two", "three", "four", "five", "six"]);
    }

    #[test]
    fn a_remembered_secret_goes_whatever_its_shape() {
        remember(&Secret::new("correct horse"));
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

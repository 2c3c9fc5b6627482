//! Values that hold credentials. None of them can be printed: the credential comes out only through `expose`.

use std::fmt;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

pub const HIDDEN: &str = "REDACTED";

/// A token, a key or a password.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// The public part of a bootstrap token.
    pub fn token_id(&self) -> Option<&str> {
        self.0.split_once('.').map(|(id, _)| id).filter(|id| id.len() == 6)
    }

    /// All of it but a bootstrap token's ID.
    pub fn private_part(&self) -> &str {
        &self.0[self.token_id().map_or(0, |id| id.len() + 1)..]
    }
}

/// A path or a URL that a user gives. A URL is shown without its user info, query and fragment.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Location(String);

/// A URL cut into what may be shown and what may not. It need not be a valid one.
pub struct UrlParts<'a> {
    /// With `://`, or empty.
    pub scheme: &'a str,
    pub user_info: &'a str,
    pub host_and_path: &'a str,
    /// From the `?` or `#` on.
    pub query: &'a str,
}

impl<'a> UrlParts<'a> {
    pub fn of(url: &'a str) -> Self {
        let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + 3));
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let port = authority.rsplit(']').next().and_then(|end| end.split_once(':')).map(|(_, port)| port);
        let is_plain_host = !authority.contains('@') && port.is_none_or(|port| port.parse::<u16>().is_ok());
        // People paste passwords with `/`, `?` and `#` unescaped, so only the last `@` surely ends one.
        let Some((user_info, rest)) = rest.rsplit_once('@').filter(|_| !is_plain_host) else {
            let (host_and_path, query) = rest.split_at(rest.find(['?', '#']).unwrap_or(rest.len()));
            return Self { scheme, user_info: "", host_and_path, query };
        };
        // That `@` may as well stand in a query, and then nothing after it is a host.
        let may_be_query = user_info.split_once('?').is_some_and(|(_, after)| after.contains('='));
        let end = if may_be_query { 0 } else { rest.find(['?', '#']).unwrap_or(rest.len()) };
        Self { scheme, user_info, host_and_path: &rest[..end], query: &rest[end..] }
    }

    pub fn public(&self) -> String {
        [self.scheme, self.host_and_path].concat()
    }

    /// The pieces that are secret, as given and decoded, to find them again in other programs' output.
    pub fn secrets(&self) -> Vec<Secret> {
        let password = self.user_info.split_once(':').map(|(_, password)| password);
        let query = self.query.split("#sha256=").next().unwrap_or_default();
        // Values like `ref=production` would take ordinary words with them.
        let values = query.split(['?', '&', '#']).filter_map(|pair| {
            let (name, value) = pair.split_once('=').unwrap_or(("", pair));
            (value.len() >= 16 || names_a_secret(name) || ["sig", "key", "code"].contains(&name)).then_some(value)
        });
        let pieces = [self.user_info].into_iter().chain(password).chain(values).filter(|piece| !piece.is_empty());
        pieces
            .flat_map(|piece| [piece.into(), percent_decode_str(piece).decode_utf8_lossy()])
            .map(Secret::new)
            .collect()
    }
}

impl Location {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn is_url(&self) -> bool {
        self.0.contains("://")
    }

    pub fn without_credentials(&self) -> Self {
        Self(self.to_string())
    }

    pub fn has_credentials(&self) -> bool {
        *self != self.without_credentials()
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_url() { f.write_str(&UrlParts::of(&self.0).public()) } else { f.write_str(&self.0) }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A program with arguments, of which only the program is shown.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct CommandLine(Vec<String>);

impl CommandLine {
    pub fn expose(&self) -> &[String] {
        &self.0
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A whole command that was given as one word has its arguments in it.
        f.write_str(self.0.first().and_then(|program| program.split_whitespace().next()).unwrap_or_default())
    }
}

impl fmt::Debug for CommandLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Whether the name of a key, flag, header or variable says that its value is a secret, and not a path to one.
pub fn names_a_secret(name: &str) -> bool {
    const ENDINGS: [&str; 19] = [
        "password",
        "passwd",
        "passphrase",
        "pwd",
        "secret",
        "token",
        "authorization",
        "credential",
        "credentials",
        "signature",
        "cookie",
        "apikey",
        "accesskey",
        "accountkey",
        "authkey",
        "certificatekey",
        "privatekey",
        "secretkey",
        "keydata",
    ];
    let backwards = || name.bytes().rev().filter(|byte| !b"-_.".contains(byte)).map(|byte| byte.to_ascii_lowercase());
    let (last_word, last_letter) = (name.rsplit(['-', '_', '.']).next().unwrap_or_default(), backwards().next());
    let mut endings = ENDINGS.iter().filter(|ending| ending.bytes().next_back() == last_letter);
    ["auth", "pass", "psk"].iter().any(|word| last_word.eq_ignore_ascii_case(word))
        || endings.any(|ending| backwards().take(ending.len()).eq(ending.bytes().rev()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_shown_without_credentials_however_they_are_spelled() {
        for (given, shown) in [
            ("https://me:hush@a.example/c?sig=hush#hush", "https://a.example/c"),
            ("HTTPS://hush@a.example", "HTTPS://a.example"),
            ("https://hush:x-oauth-basic@[fd00::1]:8443/c", "https://[fd00::1]:8443/c"),
            ("https://me:h@u/s#h? !@a.example/c?hush", "https://a.example/c"),
            ("https://me:hu/sh@a.example/c", "https://a.example/c"),
            ("https://me:hush@a.example/c?to=a@b&sig=hush", "https://"),
            ("https://a.example:8443/c?to=a@b&sig=hush", "https://a.example:8443/c"),
            ("https://a.example?hush", "https://a.example"),
            ("https://a.example/pkg@1.2/c.yaml", "https://a.example/pkg@1.2/c.yaml"),
            ("/etc/what?@.yaml", "/etc/what?@.yaml"),
        ] {
            assert_eq!(format!("{0} {0:?}", Location::new(given)), format!("{shown} {shown}"));
        }
    }

    #[test]
    fn a_urls_secrets_are_known_in_both_spellings_and_its_ordinary_words_are_not() {
        let secrets = UrlParts::of("https://me:p%40ss@h/?ref=production&sig=a%2Fb#sha256=0123456789abcdef").secrets();
        let secrets: Vec<_> = secrets.iter().map(Secret::expose).collect();
        assert_eq!(secrets, ["me:p%40ss", "me:p@ss", "p%40ss", "p@ss", "a%2Fb", "a/b"]);
    }
}

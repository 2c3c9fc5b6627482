//! Times the offline commands as whole processes, on inputs of three sizes.
//!
//! With `KUBEADM=/path/to/kubeadm` it also times `kubeadm config migrate`.

#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

const CONFIG: &str = "apiVersion: kubeadm.k8s.io/v1beta3
kind: JoinConfiguration
discovery:
  bootstrapToken: {apiServerEndpoint: 'api.example.com:6443', token: abcdef.0123456789abcdef, unsafeSkipCAVerification: true}
nodeRegistration: {name: node-1, kubeletExtraArgs: {node-labels: 'zone=a,pool=general'}}
";
const HEADER: &str = "apiVersion: kubeadm-agent/v1\nkind: AgentConfig\n";

/// The median in milliseconds. `prepare` runs before each, untimed.
fn time(program: &str, line: &str, folder: &Path, prepare: impl Fn()) -> f64 {
    let run = |_| {
        prepare();
        let started = Instant::now();
        let status = Command::new(program)
            .args(line.split(' '))
            .current_dir(folder)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status();
        assert!(status.unwrap().success(), "{line}");
        started.elapsed().as_secs_f64() * 1000.0
    };
    let mut times: Vec<_> = (0..9).map(run).collect();
    times.sort_by(f64::total_cmp);
    times[4]
}

fn row(name: &str, times: [f64; 3]) {
    println!("| {name} | {:.1} | {:.1} | {:.1} | {:.1}x |", times[0], times[1], times[2], times[2] / times[1]);
}

/// A file with `keys` keys, in sections of ten where the format has them.
fn file(format: &str, keys: impl Iterator<Item = usize>, value: &str) -> String {
    let mut section = usize::MAX;
    let lines = keys.map(|key| {
        let is_first = std::mem::replace(&mut section, key / 10) != key / 10;
        let head = |text: String| if is_first { text } else { String::new() };
        match format {
            "yaml" => head(format!("section{section}:\n")) + &format!("  key{key}: {value} # why\n"),
            "toml" => head(format!("[section{section}]\n")) + &format!("key{key} = \"{value}\" # why\n"),
            "json" => format!("  \"key{key}\": \"{value}\",\n"),
            _ => format!("KEY{key}={value}\n"),
        }
    });
    let text: String = lines.collect();
    if format == "json" { format!("{{\n{}\n}}\n", text.trim_end_matches([',', '\n'])) } else { text }
}

fn main() {
    let agent = std::env::var("AGENT").unwrap_or(env!("CARGO_BIN_EXE_kubeadm-agent").to_owned());
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let put = |name: &str, text: &str| std::fs::write(folder.join(name), text).unwrap();
    put("config", CONFIG);
    if let Ok(kubeadm) = std::env::var("KUBEADM") {
        println!(
            "kubeadm config migrate: {:.1} ms",
            time(&kubeadm, "config migrate --old-config config", folder, || ())
        );
    }
    let line = "new-cluster --endpoint api.example.com:6443 --kubernetes-version v1.34.3 --output new";
    let clear = || drop(std::fs::remove_dir_all(folder.join("new")));
    println!("new-cluster: {:.1} ms", time(&agent, line, folder, clear));
    println!("| ms with this many args | 10 | 1,000 | 10,000 | last step |");
    for command in ["render", "validate", "explain", "user-data"] {
        let times = [10, 1000, 10_000].map(|count| {
            let arg = |index| {
                format!(
                    "  - {{name: {}, value: k{index}=v}}\n",
                    if index % 2 == 0 { "node-labels".to_owned() } else { format!("flag-{index}") }
                )
            };
            put("layer", &format!("{HEADER}extraArgs:\n  kubelet:\n{}", (0..count).map(arg).collect::<String>()));
            time(&agent, &format!("{command} --kubernetes-version 1.34 --config config --layer layer"), folder, || ())
        });
        row(command, times);
    }
    println!("| ms with this many keys | 50 | 5,000 | 50,000 | last step |");
    for (format, command) in
        ["yaml", "json", "toml", "env"].into_iter().flat_map(|format| [(format, "plan"), (format, "apply")])
    {
        let times = [50, 5000, 50_000].map(|count| {
            // Sets a fifth of the keys, and adds a fiftieth.
            put("content", &file(format, (0..count + count / 10).step_by(5), "wanted-value"));
            put("layer", &format!("{HEADER}files: [{{path: /file.{format}, contentFrom: /content}}]"));
            let original = file(format, 0..count, "original-value");
            time(&agent, &format!("{command} --root . --layer layer"), folder, || {
                let _ = std::fs::remove_dir_all(folder.join("var"));
                put(&format!("file.{format}"), &original);
            })
        });
        row(&format!("{command}, {format}"), times);
    }
}

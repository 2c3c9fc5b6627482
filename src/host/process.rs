//! Runs programs so that none outlives the agent's interest in it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::Child;
use tokio::time::{Instant, sleep, timeout};

use crate::base::failure::{Failure, Result};

const LONGEST_LINE: u64 = 64 << 10;
/// A child that a program leaves behind may hold its pipes open for ever.
const LAST_OUTPUT: Duration = Duration::from_millis(200);
const LONGEST_BUSY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Out,
    Error,
}

pub struct Command(tokio::process::Command);

/// Kills the program's whole group, also when the future that runs it is dropped.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = killpg(self.0, Signal::SIGKILL);
    }
}

impl Command {
    pub fn new(program: impl AsRef<OsStr>, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        let mut command = tokio::process::Command::new(program);
        command.args(args).env_remove("NOTIFY_SOCKET");
        Self(command)
    }

    /// Gives the program this environment and no other.
    pub fn within(mut self, environment: &BTreeMap<String, String>, directory: &Path) -> Self {
        self.0.env_clear().envs(environment).current_dir(if directory.is_dir() { directory } else { Path::new("/") });
        self
    }

    /// Runs it in a process group of its own and hands over its output line by line.
    pub async fn run(mut self, on_line: impl FnMut(Stream, &str)) -> io::Result<ExitStatus> {
        self.0.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // SAFETY: prctl is async-signal-safe, and nothing else happens between fork and exec.
        #[expect(unsafe_code, reason = "the only way to have the child die when the agent is killed")]
        unsafe {
            self.0.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?));
        }
        let mut child = self.spawn().await?;
        let _group = child.id().map(|pid| Group(Pid::from_raw(pid as i32)));
        let on_line = std::cell::RefCell::new(on_line);
        let (out, error) = (child.stdout.take(), child.stderr.take());
        let output = async {
            tokio::join!(
                lines(out, |line| on_line.borrow_mut()(Stream::Out, line)),
                lines(error, |line| on_line.borrow_mut()(Stream::Error, line))
            )
        };
        tokio::pin!(output);
        tokio::select! {
            _ = &mut output => child.wait().await,
            status = child.wait() => {
                let _ = timeout(LAST_OUTPUT, output).await;
                status
            }
        }
    }

    /// A file that has just been written stays open in each child that was forked meanwhile, until that child's exec.
    async fn spawn(&mut self) -> io::Result<Child> {
        let since = Instant::now();
        loop {
            match self.0.spawn() {
                Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy && since.elapsed() < LONGEST_BUSY => {
                    sleep(Duration::from_millis(10)).await
                }
                result => return result,
            }
        }
    }

    /// Its standard output, or a failure with its standard error.
    pub async fn output(self, limit: Duration) -> Result<String> {
        let name = self.to_string();
        let (mut out, mut error) = (String::new(), String::new());
        let collect =
            |stream, line: &str| if stream == Stream::Out { &mut out } else { &mut error }.extend([line, "\n"]);
        match timeout(limit, self.run(collect)).await {
            Ok(Ok(status)) if status.success() => Ok(out),
            Ok(Ok(status)) => Err(Failure::host(format!("`{name}` ended with {status}: {error}"))),
            Ok(Err(error)) => Err(Failure::host(format!("cannot run `{name}`: {error}"))),
            Err(_) => Err(Failure::host(format!("`{name}` did not end within {limit:?}"))),
        }
    }
}

impl std::fmt::Display for Command {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let command = self.0.as_std();
        let words = std::iter::once(command.get_program()).chain(command.get_args()).map(OsStr::to_string_lossy);
        f.write_str(&crate::base::redact::redact(&words.collect::<Vec<_>>().join(" ")))
    }
}

async fn lines(stream: Option<impl AsyncRead + Unpin>, mut on_line: impl FnMut(&str)) {
    let Some(mut reader) = stream.map(BufReader::new) else { return };
    let (mut line, mut is_cut) = (Vec::new(), false);
    while (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut line).await.is_ok_and(|length| length > 0) {
        // A line that is too long is dropped whole, since a cut could fall inside a secret.
        let was_cut = std::mem::replace(&mut is_cut, line.len() as u64 == LONGEST_LINE && !line.ends_with(b"\n"));
        if !was_cut && !is_cut {
            on_line(String::from_utf8_lossy(&line).trim_end_matches(['\n', '\r']));
        }
        line.clear();
    }
}

/// Becomes another program, and so returns only a failure.
pub fn become_program(program: &Path, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Failure {
    super::fs::failed("run", program)(std::process::Command::new(program).args(args).exec())
}

/// Blanks these of the process's own arguments, which any user could otherwise read in the process list.
pub fn hide_arguments(is_secret: impl Fn(usize) -> bool) -> io::Result<()> {
    /// Where the arguments start in memory, counted from the field after the process's name.
    const ARG_START_FIELD: usize = 45;
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let start = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(ARG_START_FIELD)?.parse().ok());
    let mut address: u64 = start.ok_or(io::ErrorKind::Unsupported)?;
    let memory = std::fs::File::options().write(true).open("/proc/self/mem")?;
    for (index, argument) in std::env::args_os().enumerate() {
        if is_secret(index) {
            memory.write_all_at(&vec![b'*'; argument.len()], address)?;
        }
        address += argument.len() as u64 + 1;
    }
    Ok(())
}

/// This program's path, also after an upgrade has replaced the file.
pub fn own_path() -> Result<PathBuf> {
    let path = std::env::current_exe().map_err(|error| Failure::host(format!("cannot find this program: {error}")))?;
    Ok(path.to_string_lossy().trim_end_matches(" (deleted)").into())
}

/// Every program of this name on a search path, first to last.
pub fn on_path<'a>(name: &'a str, search_path: &'a str) -> impl Iterator<Item = PathBuf> + 'a {
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    std::env::split_paths(search_path).map(move |directory| directory.join(name)).filter(is_program)
}

/// The shim is a link to the agent, which may be another copy of it than this one.
pub fn is_shim(path: &Path) -> bool {
    path.canonicalize().is_ok_and(|target| {
        own_path().is_ok_and(|own| own == target) || target.file_name().is_some_and(|name| name == "kubeadm-agent")
    })
}

pub fn find_kubeadm(search_path: &str) -> Result<PathBuf> {
    on_path("kubeadm", search_path).find(|path| !is_shim(path)).ok_or_else(|| {
        Failure::config(format!("kubeadm is not on PATH ({search_path})"))
            .hint("install kubeadm, or set kubernetes.version, and run the command again")
    })
}

/// Tells a process from a later one with its number. Nothing if it has ended.
pub fn identity(pid: u32) -> Option<String> {
    let stat = super::fs::peek(Path::new(&format!("/proc/{pid}/stat")))?;
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    (fields[0] != "Z").then_some(format!("{pid} {}", fields.get(19)?))
}

pub fn is_running(program: &str) -> bool {
    // The kernel keeps 15 bytes of a name.
    let name = &program[..program.len().min(15)];
    let processes = super::fs::list(Path::new("/proc")).unwrap_or_default();
    processes.iter().filter_map(|process| super::fs::peek(&process.join("comm"))).any(|comm| comm.trim_end() == name)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::OpenOptionsExt;

    use super::*;

    #[tokio::test]
    async fn a_program_that_is_still_open_for_writing_runs_once_it_is_closed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("program");
        let mut file = std::fs::File::options().write(true).create_new(true).mode(0o755).open(&path).unwrap();
        file.write_all(b"#!/bin/sh\necho ran").unwrap();
        let run = Command::new(&path, [""; 0]).output(Duration::from_secs(60));
        let (output, ()) = tokio::join!(biased; run, async { drop(file) });
        assert_eq!(output, Ok("ran\n".to_owned()));
    }
}

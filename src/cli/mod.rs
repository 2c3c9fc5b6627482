//! The command line: one file for each command or family of commands.

mod apply;
mod doctor;
mod follow;
mod install;
mod join;
mod kubeadm_flags;
mod manual;
mod new_cluster;
mod offline;
mod shim;
mod status;
mod upgrade;
mod user_data;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::prelude::*;

use crate::base::failure::{Exit, Failure, Result};
use crate::base::redact::redact;
use crate::base::secret::{Location, names_a_secret};
use crate::engine::{await_turn, service};
use crate::host::Root;
use crate::kubeadm::Action;

/// Turns a freshly booted machine into a Kubernetes node with kubeadm, and says why when it cannot.
#[derive(Parser)]
#[command(name = "kubeadm-agent", version, max_term_width = 110)]
#[command(after_help = "Exit codes: 0 success, 1 the agent or this machine, 2 bad usage or config, \
                        3 a failure that retrying cannot fix, 4 the deadline, 5 a file conflict, 6 changes pending (plan --exit-code).")]
struct Cli {
    /// Work on the files of an image in this directory, without systemd
    #[arg(
        long,
        global = true,
        env = "KUBEADM_AGENT_ROOT",
        default_value = "/",
        value_name = "DIR",
        hide_default_value = true,
        display_order = 900
    )]
    root: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Join a cluster. Takes the flags of `kubeadm join`, and ends when the node is verified or the run has failed
    Join(join::Args),
    /// Make a new cluster. Takes the flags of `kubeadm init`
    Init(join::Args),
    /// Upgrade this node, whatever its role, and keep its layers
    Upgrade(upgrade::Args),
    /// Take this node out of its cluster, and clean the machine for reuse
    Leave(upgrade::LeaveArgs),
    /// Write and enable kubeadm-agent.service for this binary
    Install(install::Args),
    /// Stop and remove the service and the shim. The node stays as it is
    Uninstall,
    /// Do the work; this is what the service runs
    Daemon,
    /// Show the state of the run
    Status(status::Args),
    /// Wait for the run to end, and exit with its result
    Wait(follow::WaitArgs),
    /// Start a failed run again, taking up edits to its files
    Retry(join::Place),
    /// Print the config that kubeadm would be given
    Render(offline::Args),
    /// Check a config and its layers, and list every fault
    Validate(offline::Args),
    /// Show which layer gave each value
    Explain(offline::Args),
    /// Show what `apply` would change
    Plan(apply::PlanArgs),
    /// Bring files, the kubelet, the control plane and the Node in line with the layers
    Apply(apply::Args),
    /// Run the read-only checks of a join, and say what would stop it
    Doctor(offline::Sources),
    /// Write a redacted archive for a bug report
    Bundle(status::BundleArgs),
    /// Write the configs of a new cluster, whose machines may all boot at once
    NewCluster(new_cluster::Args),
    /// Print cloud-init user data for a config and its layers. Takes the flags of `kubeadm join` and `init`
    UserData(user_data::Args),
    /// Print a JSON Schema
    Schema(manual::SchemaArgs),
    /// Write the man pages and shell completions into a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
    /// End once this node may restart its control plane. A kubelet that an upgrade has left stopped starts after this
    #[command(hide = true)]
    AwaitTurn,
}

const EXAMPLES: &[&str] = &[
    "join --config /run/kubeadm/join.yaml --layer gpu.yaml",
    "init --config /run/kubeadm/init.yaml --upload-certs",
    "upgrade v1.34.3",
    "leave --yes",
    "install --shim",
    "uninstall",
    "daemon",
    "status -o json",
    "wait --timeout 30m",
    "retry",
    "render --config join.yaml --kubernetes-version 1.34",
    "validate --config join.yaml --layer gpu.yaml",
    "explain --config join.yaml --layer gpu.yaml",
    "plan --layer gpu.yaml",
    "apply --root /mnt/image --layer gpu.yaml",
    "doctor --config join.yaml",
    "bundle -o /tmp",
    "new-cluster --endpoint api.example.com:6443 --kubernetes-version v1.34.3 --output cluster",
    "user-data --config join.yaml --layer gpu.yaml > user-data.yaml",
    "schema BootstrapStatus",
];

fn command() -> clap::Command {
    let command = Cli::command().mut_subcommand("join", |join| kubeadm_flags::add(join, Action::Join));
    let command = command.mut_subcommand("init", |init| kubeadm_flags::add(init, Action::Init));
    let command = command.mut_subcommand("user-data", kubeadm_flags::add_both);
    EXAMPLES.iter().fold(command, |command, example| {
        let name = example.split(' ').next().unwrap_or_default();
        command.mut_subcommand(name, |own| own.after_help(format!("Example:\n  kubeadm-agent {example}")))
    })
}

pub fn main() -> ExitCode {
    let given: Vec<_> = std::env::args_os().collect();
    let result = shim::arguments(given.clone()).and_then(|arguments| {
        hide_secrets(&given);
        let (arguments, unknown) = kubeadm_flags::set_aside_unknown(&command(), arguments);
        match command()
            .try_get_matches_from(arguments)
            .and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)))
        {
            Ok((cli, matches)) => block_on(dispatch(cli, &matches, unknown)),
            Err(error) if error.use_stderr() => {
                // The word that clap quotes may be a token.
                let _ = write!(std::io::stderr(), "{}", redact(&error.to_string()));
                Ok(Exit::BadInput as u8)
            }
            Err(help) => help.exit(),
        }
    });
    ExitCode::from(result.unwrap_or_else(|failure| {
        say(&format!("{failure} (hint: {})", failure.hint));
        failure.reason.exit() as u8
    }))
}

fn hide_secrets(arguments: &[std::ffi::OsString]) {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
    let is_secret = |index: usize| {
        let is_secret_flag = |word: &str| word.starts_with("--") && names_a_secret(word);
        let word = &words[index];
        let follows_its_flag = index > 0 && is_secret_flag(&words[index - 1]);
        follows_its_flag
            || word.split_once('=').is_some_and(|(flag, _)| is_secret_flag(flag))
            || Location::new(word.as_ref()).has_credentials()
    };
    if (0..words.len()).any(is_secret)
        && let Err(error) = crate::host::process::hide_arguments(is_secret)
    {
        say(&format!("warning: cannot take the credentials out of the process list: {error}"));
    }
}

fn block_on(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| Failure::host(error.to_string()))?;
    let result = runtime.block_on(Box::pin(work));
    // A DNS lookup cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn dispatch(Cli { root, command }: Cli, matches: &ArgMatches, unknown: Vec<String>) -> Result<u8> {
    if !root.is_dir() {
        return Err(Failure::config(format!("--root: {} is not a directory", root.display()))
            .hint("name the directory that holds the image"));
    }
    let root = &Root::new(&root);
    let flags = |action| {
        kubeadm_flags::Given::new(action, matches.subcommand().map_or(matches, |(_, own)| own), unknown.clone())
    };
    match command {
        Command::Join(args) => return join::run(root, args, flags(Action::Join)).await,
        Command::Init(args) => return join::run(root, args, flags(Action::Init)).await,
        Command::Upgrade(args) => return upgrade::upgrade(root, args, unknown).await,
        Command::Leave(args) => return upgrade::leave(root, args).await,
        Command::Retry(place) => return join::retry(root, place).await,
        Command::Wait(args) => return follow::wait(root, args).await,
        Command::Validate(args) => return offline::validate(root, args).await,
        Command::Render(args) => return offline::render(root, args).await,
        Command::Explain(args) => return offline::explain(root, args).await,
        Command::Doctor(sources) => return doctor::run(root, sources).await,
        Command::Plan(args) => return apply::plan(root, args).await,
        Command::Apply(args) => return apply::apply(root, args).await,
        Command::UserData(args) => return user_data::run(args, flags(Action::Join)),
        Command::NewCluster(args) => new_cluster::run(args),
        Command::Install(args) => install::install(root, args).await,
        Command::Uninstall => install::uninstall(root).await,
        Command::Daemon => {
            if std::env::var_os("JOURNAL_STREAM").is_none() || !log_to_journal() {
                log_to_stderr(Level::DEBUG);
            }
            service::daemon(root).await
        }
        Command::Status(args) => status::show(root, args),
        Command::Bundle(args) => status::bundle(root, args).await,
        Command::Schema(args) => manual::schema(args),
        Command::Manual { directory } => manual::write(self::command(), &directory),
        Command::AwaitTurn => await_turn(root).await,
    }
    .map(|()| SUCCESS)
}

const SUCCESS: u8 = Exit::Success as u8;

/// Progress and errors. Nobody may be listening, which is no reason to stop.
fn say(line: &str) {
    let _ = writeln!(std::io::stderr(), "kubeadm-agent: {line}");
}

/// Results.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Failure::host(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Only our own events: those of the HTTP libraries are not redacted.
fn ours(level: Level) -> tracing_subscriber::filter::Targets {
    tracing_subscriber::filter::Targets::new().with_target("kubeadm_agent", level)
}

fn log_to_journal() -> bool {
    let journal = tracing_journald::layer().map(|layer| layer.with_syslog_identifier("kubeadm-agent".to_owned()));
    journal.is_ok_and(|journal| {
        tracing_subscriber::registry().with(journal.with_filter(ours(Level::DEBUG))).try_init().is_ok()
    })
}

fn log_to_stderr(level: Level) {
    let lines = tracing_subscriber::fmt::layer()
        .without_time()
        .with_target(false)
        .with_level(false)
        .log_internal_errors(false)
        .with_writer(std::io::stderr);
    let _ = tracing_subscriber::registry().with(lines.with_filter(ours(level))).try_init();
}

//! `install` and `uninstall`.

use std::path::{Path, PathBuf};

use super::say;
use crate::base::failure::{Failure, Result};
use crate::config::inputs;
use crate::host::fs::{self, Access};
use crate::host::process::{is_shim, on_path, own_path};
use crate::host::systemd::{AGENT, Systemd};
use crate::host::{Root, store};
use crate::node::installed::Kubeadm;
use crate::node::kubelet;

const TEMPLATE: &str = include_str!("../../systemd/kubeadm-agent.service");
const UNIT: &str = "/etc/systemd/system/kubeadm-agent.service";
const ENABLING_LINK: &str = "/etc/systemd/system/multi-user.target.wants/kubeadm-agent.service";
/// For when no directory on PATH can take the shim.
const OWN_DIRECTORY: &str = "/opt/kubeadm-agent/bin";
/// A file in the state directory that says where the shim is.
const SHIM_RECORD: &str = "shim";

#[derive(clap::Args)]
pub struct Args {
    /// Also put a `kubeadm` early on PATH that sends join and init to the agent
    #[arg(long)]
    shim: bool,
}

fn unit_for(program: &Path) -> Result<String> {
    let path = program.to_string_lossy();
    // systemd takes none of these in a program's path, however they are escaped.
    if path.contains(|c: char| c.is_control() || "\"'\\".contains(c)) {
        return Err(Failure::config(format!("systemd cannot run {path:?}")).hint("move the program to /usr/local/bin"));
    }
    let word = if path.contains(' ') { format!("\"{path}\"") } else { path.into_owned() };
    Ok(TEMPLATE.replace("=kubeadm-agent ", &format!("={} ", word.replace('%', "%%"))))
}

pub async fn install(root: &Root, args: Args) -> Result<()> {
    let own = own_path()?;
    let program = own.strip_prefix(root.follow("/")).map_or(own.clone(), |inside| Path::new("/").join(inside));
    if ["/run", "/tmp", "/dev/shm"].iter().any(|directory| program.starts_with(directory)) {
        say(&format!(
            "warning: {} may be gone after a reboot, and then nothing resumes; install from /usr/local/bin or /opt/bin",
            program.display()
        ));
    }
    let unit = unit_for(&program)?;
    let is_new = fs::peek(&root.at(UNIT)).as_ref() != Some(&unit);
    if is_new {
        crate::host::backups::keep(root, UNIT.as_ref())?;
        fs::write(&root.at(UNIT), unit, Access::PUBLIC)?;
    }
    if root.at(ENABLING_LINK).read_link().is_err() {
        fs::link(Path::new(UNIT), &root.at(ENABLING_LINK))?;
    }
    // Whoever put the program there may not have synced it, and a resume after a power cut needs it whole.
    fs::sync_all([own])?;
    if let Some(systemd) = Systemd::of(root).filter(|_| is_new) {
        // The wait for systemd is the moment to ask kubeadm what a join would otherwise have to.
        let request = inputs::new_request(root, Default::default());
        let (reloaded, kubeadm) = tokio::join!(systemd.control(&["daemon-reload"]), Kubeadm::find(root, &request));
        kubeadm.iter().for_each(|kubeadm| kubeadm.remember(root));
        reloaded?;
    }
    // No join is going to start it on such a node, and its certificates would run out unwatched.
    if let Some(systemd) = Systemd::of(root).filter(|_| kubelet::credentials(root).is_some()) {
        systemd.control(&["start", "--no-block", AGENT]).await?;
    }
    say(&format!("installed {AGENT}"));
    if args.shim { install_shim(root, &program) } else { Ok(()) }
}

fn install_shim(root: &Root, program: &Path) -> Result<()> {
    let search_path = std::env::var("PATH").unwrap_or_default();
    let is_real = |shim: &PathBuf| {
        root.at(shim).symlink_metadata().is_ok()
            && !is_shim(&root.follow(shim))
            && root.at(shim).read_link().ok().as_deref() != Some(program)
    };
    let places = std::env::split_paths(&search_path)
        .filter(|directory| directory.is_absolute())
        .map(|directory| directory.join("kubeadm"));
    let mut ahead = places
        .take_while(|shim| !is_real(shim))
        .filter(|shim| root.at(shim).parent().is_some_and(Path::is_dir) || shim.starts_with(OWN_DIRECTORY));
    let shim = match ahead.find(|shim| fs::link(program, &root.at(shim)).is_ok()) {
        Some(shim) => {
            say(&format!(
                "installed the shim {}; a shell that has already run kubeadm needs `hash -r` to see it",
                shim.display()
            ));
            shim
        }
        None => {
            let shim = Path::new(OWN_DIRECTORY).join("kubeadm");
            fs::link(program, &root.at(&shim))?;
            say(&format!(
                "warning: no writable directory comes before kubeadm's on PATH; add the command `export PATH={OWN_DIRECTORY}:$PATH` before this one"
            ));
            shim
        }
    };
    store::make_directory(root)?;
    fs::write(&root.state(SHIM_RECORD), shim.to_string_lossy().as_bytes(), Access::PRIVATE)
}

pub async fn uninstall(root: &Root) -> Result<()> {
    let systemd = Systemd::of(root);
    if let Some(systemd) = systemd
        && systemd.unit(AGENT).await?.is_loaded
    {
        systemd.control(&["stop", AGENT]).await?;
    }
    crate::host::backups::keep(root, UNIT.as_ref())?;
    let search_path = std::env::var("PATH").ok().filter(|_| root.is_real()).unwrap_or_default();
    let recorded = fs::peek(&root.state(SHIM_RECORD)).map(|shim| root.at(shim));
    let is_ours =
        |shim: &PathBuf| shim.read_link().is_ok_and(|target| is_shim(shim) || target.ends_with("kubeadm-agent"));
    let shims = on_path("kubeadm", &search_path).chain(recorded).filter(is_ours);
    shims
        .chain([root.state(SHIM_RECORD), root.at(ENABLING_LINK), root.at(UNIT)])
        .try_for_each(|path| fs::remove(&path))?;
    if let Some(systemd) = systemd {
        systemd.control(&["daemon-reload"]).await?;
    }
    say(&format!("removed {AGENT}; the node and {} stay as they are", crate::host::paths::STATE_DIR));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_programs_path_stays_text() {
        assert!(unit_for(Path::new("/a b/%i/agent")).unwrap().contains("ExecStart=\"/a b/%%i/agent\" daemon\n"));
        assert!(unit_for(Path::new("/a\nExecStartPre=/b")).is_err());
    }
}

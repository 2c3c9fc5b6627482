//! Copies of the kubelet's files while `kubeadm upgrade` runs, which writes them in place and does not sync them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::json;

use crate::base::failure::Result;
use crate::host::fs::{self, Access};
use crate::host::{Root, backups, paths, store};

const FILES: [&str; 4] =
    [paths::KUBELET_CONFIG, paths::KUBELET_FLAGS, "/var/lib/kubelet/instance-config.yaml", paths::KUBELET_CONF];

fn copies(root: &Root) -> PathBuf {
    root.state(store::SCRATCH).join("kubelet.json")
}

pub fn keep(root: &Root) -> Result<()> {
    let read = |path: &'static str| {
        Some((path, (fs::peek(&root.follow(path))?, Access::of(&root.follow(path).metadata().ok()?))))
    };
    fs::make_directory(&root.state(store::SCRATCH), 0o700)?;
    fs::write(
        &copies(root),
        json!(BTreeMap::from_iter(FILES.into_iter().filter_map(read))).to_string(),
        Access::PRIVATE,
    )
}

/// For when kubeadm has ended well.
pub fn commit(root: &Root) -> Result<()> {
    fs::sync_all(FILES.map(|path| root.follow(path)).into_iter().chain(fs::list(&root.at("/etc/kubernetes/tmp"))?))?;
    fs::remove(&copies(root))
}

/// Puts back what a kubeadm that did not end may have torn. Says whether there was one.
pub fn restore(root: &Root) -> Result<bool> {
    let Some(text) = fs::peek(&copies(root)) else { return Ok(false) };
    for (path, (text, access)) in serde_json::from_str::<BTreeMap<PathBuf, (String, Access)>>(&text).unwrap_or_default()
    {
        if fs::peek(&root.follow(&path)).as_ref() != Some(&text) {
            // It may be an operator's correction.
            backups::keep(root, &path)?;
            fs::write(&root.follow(path), text, access)?;
        }
    }
    fs::remove(&copies(root)).map(|()| true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_file_goes_back_and_is_backed_up() {
        let folder = tempfile::tempdir().unwrap();
        let root = &Root::new(folder.path());
        let write = |text| fs::write(&root.at(paths::KUBELET_CONFIG), text, Access::PUBLIC).unwrap();
        write("maxPods: 1");
        keep(root).unwrap();
        write("maxPods: 2");
        assert_eq!([restore(root), restore(root)], [Ok(true), Ok(false)]);
        assert_eq!(fs::peek(&root.at(paths::KUBELET_CONFIG)).unwrap(), "maxPods: 1");
        let state = root.at(paths::STATE_DIR);
        let mut kept = fs::list_deep(&state).unwrap().into_iter().filter_map(|name| fs::peek(&state.join(name)));
        assert!(kept.any(|text| text == "maxPods: 2"));
    }
}

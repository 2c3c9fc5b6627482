//! The manifest that stands in for a static pod's while the pod stops.
//!
//! The kubelet holds a pod back for 10 to 15 s if the one before it is still stopping, and so starts the parts of a
//! control plane late and out of order. A stand-in takes that wait in the new manifest's place. It is the old pod under
//! another hash, so a node on which the agent dies at this point still runs.

use super::record::{Bytes, Snapshot};
use crate::format::yaml::{self, Node, Origin, emit_all};

const MARK: &str = "metadata.annotations.kubeadm-agent/stopping";

/// Each `mark` makes it another pod to the kubelet. Nothing if the manifest does not parse.
pub fn of(old: &Snapshot, mark: u64) -> Option<Snapshot> {
    let mut pod = parse(old)?;
    pod.set(MARK, Node::text(format!("turn-{mark}"), &Origin::default()));
    Some(Snapshot { bytes: Bytes(emit_all([&pod]).into_bytes()), access: old.access })
}

/// False for one that someone has edited.
pub fn is_for(file: Option<&Snapshot>, old: Option<&Snapshot>) -> bool {
    let Some((file, old)) = file.zip(old).filter(|(file, old)| file != old) else { return false };
    parse(file).is_some_and(|pod| pod.get(MARK).is_some()) && of(file, 0) == of(old, 0)
}

fn parse(file: &Snapshot) -> Option<Node> {
    yaml::parse("", str::from_utf8(&file.bytes.0).ok()?).ok()?.into_iter().next().filter(|pod| pod.as_map().is_some())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fs::Access;

    fn file(text: &str) -> Snapshot {
        Snapshot { bytes: Bytes(text.into()), access: Access::PRIVATE }
    }

    #[test]
    fn a_stand_in_is_known_until_someone_edits_it() {
        let old = file("# note\nmetadata: {name: etcd, annotations: {a.b/c: '1'}}\nspec: {priority: 2}\n");
        let [first, second] = [1, 2].map(|mark| of(&old, mark).unwrap());
        let text = String::from_utf8(first.bytes.0.clone()).unwrap();
        let edited = file(&text.replace("priority: 2", "priority: 3"));
        assert!(first != second && text.contains("a.b/c"));
        let found = [&first, &second, &edited, &old].map(|file| is_for(Some(file), Some(&old)));
        assert_eq!(found, [true, true, false, false]);
    }
}

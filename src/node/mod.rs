//! Looks at the Kubernetes node that this machine is, or is becoming, and mends what the agent's own attempts left.

pub mod copies;
pub mod installed;
pub mod kubelet;
pub mod leftovers;
pub mod membership;
pub mod patches;
pub mod pods;
pub mod runtime;
pub mod verify;

//! Looks at the Kubernetes node that this machine is, or is becoming, and repairs what the agent's own attempts left.

pub mod binaries;
pub mod binaries_unit;
pub mod certificates;
pub mod copies;
pub mod facts;
pub mod health;
pub mod installed;
pub mod kubelet;
pub mod kubelet_minor;
pub mod kubelet_unit;
pub mod labels;
pub mod leftovers;
pub mod membership;
pub mod patches;
pub mod pods;
pub mod runtime;
pub mod serving_certificate;

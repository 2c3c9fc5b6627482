//! Managed files: what the layers want of them, what that would change, and making the change safely.

mod apply;
mod containerd;
pub mod drift;
pub mod kubelet;
mod plan;
mod record;
mod spec;

pub use apply::Files;
pub use plan::{Change, Plan};
pub use spec::{Specs, specs};

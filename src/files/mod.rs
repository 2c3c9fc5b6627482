//! Managed files: what the layers want of them, what that would change, and making the change safely.

mod activate;
mod apply;
mod containerd;
mod containerd_version;
mod control_plane;
pub mod drift;
mod in_use;
pub mod kubelet;
mod kubelet_env;
mod managed;
mod plan;
mod reconcile;
mod record;
mod sensitive;
mod spec;
mod stand_in;
pub mod static_pods;

pub use activate::{NewKubelet, restart_kubelet};
pub use kubelet_env::read_kubelet_env;
pub use managed::Files;
pub use plan::{Change, Plan};
pub use reconcile::Stage;
pub use record::Record;
pub use spec::check_entries;

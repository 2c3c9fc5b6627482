//! Does what is asked, and resumes it after a crash or a reboot.
//!
//! The node is observed into facts, `lifecycle` and each operation's `decide` choose a step, and a driver does it.

pub mod apply;
pub mod bootstrap;
mod context;
mod deadline;
mod drift;
mod idle;
pub mod inbox;
pub mod lifecycle;
mod operations;
mod output;
mod progress;
mod reset;
mod run;
pub mod service;
pub mod state;
mod verify;

pub use operations::held_kubelet::await_turn;

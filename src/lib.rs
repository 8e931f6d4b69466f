//! The library behind the `ralphbox` command. It is not a stable interface.
//!
//! `docs/architecture.md` says how the modules fit together.

pub mod agent;
mod atomic_file;
pub mod backlog;
pub mod cli;
pub mod config;
pub mod gate;
pub mod gateway;
pub mod guest;
pub mod image;
pub mod journal;
pub mod problem;
pub mod queue;
pub mod run;
pub mod sandbox;
pub mod supervisor;
pub mod text;
pub mod view;
pub mod workflow;
pub mod workspace;

//! The library behind the `ralphbox` command. It is not a stable interface.
//!
//! `docs/architecture.md` says how the modules fit together.

pub mod agent;
mod atomic_file;
mod checks;
pub mod cli;
pub mod config;
mod domain;
mod error;
mod exec;
pub mod gateway;
pub mod git;
mod guards;
pub mod guest;
mod image;
pub mod journal;
mod modes;
mod nonblocking_writer;
mod ops;
mod queue;
mod run;
mod sandbox;
mod setup;
mod spec;
pub mod text;
mod view;
mod workflow;
mod workspace;

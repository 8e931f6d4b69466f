//! The Docker engine. No other module uses bollard.

mod connection;
mod engine;
mod errors;
mod flavour;
mod images;
mod owner;
mod podman;
mod spec;

pub use connection::Docker;

//! The HTTP proxy, which applies the network policy.

mod connection;
pub mod download_cache;
mod forward;
mod handler;
pub mod proxy;
pub mod tls;
mod tunnel;

pub use connection::CommandContext;
pub use handler::handle;

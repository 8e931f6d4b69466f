//! The gateway: the model proxy and the HTTP proxy, which are a sandbox's only way to the network.
//! It runs in the controller, and holds the keys.

mod address;
mod http;
pub mod model;
mod server;
mod session;
mod upstream;
mod web;

pub use self::address::is_public;
pub use self::session::{Forwards, Grant, Visit};
pub use self::upstream::{Addresses, Roots, Upstream, crypto};
pub use self::web::{Authority, Shelf, WebDoor};

//! The HTTP proxy, which applies the network policy.

mod connection;
mod forward;
mod handler;
mod proxy;
mod shelf;
mod tls;
mod tunnel;

pub use self::connection::CommandContext;
pub use self::handler::handle;
pub use self::proxy::WebDoor;
pub use self::shelf::Shelf;
pub use self::tls::Authority;

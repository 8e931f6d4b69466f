//! The model proxy: a reverse proxy that adds the key, applies the tool allowlist and meters usage.
//!
//! A request goes through `handler`, `validate`, `retry` (or `player` in a replay) and `reply`.

mod api;
mod budget;
mod call;
mod failure;
mod handler;
mod health;
mod player;
mod prices;
mod proxy;
mod recovery;
mod reply;
mod retry;
mod sse;
mod tape;
mod tools;
mod usage;
mod validate;

pub use self::api::Provider;
pub use self::budget::Budget;
pub use self::player::Player;
pub use self::prices::Prices;
pub use self::proxy::{Account, ModelDoor, Switchboard, Trouble};
pub use self::tape::Recorder;
pub use self::tools::ToolFilter;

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
mod recording;
mod recovery;
mod reply;
mod retry;
mod sse;
mod tools;
mod usage;
mod validate;

pub use api::Provider;
pub use budget::Budget;
pub use player::Player;
pub use prices::Prices;
pub use proxy::{ModelProxy, ModelShared, ProviderAccount, ProviderError};
pub use recording::Recorder;
pub use tools::ToolFilter;

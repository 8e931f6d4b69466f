//! The gateway: the model proxy and the HTTP proxy, which are a sandbox's only way to the network.
//! It runs in the controller, and holds the keys.

mod address;
mod http;
mod http_proxy;
pub mod model_proxy;
mod server;
mod session;
mod upstream;

pub use address::is_public;
pub use http_proxy::download_cache::DownloadCache;
pub use http_proxy::proxy::HttpProxy;
pub use http_proxy::tls::CertificateAuthority;
pub use session::{Forwards, Permissions, ProxySession};
pub use upstream::{Addresses, Roots, Upstream, crypto_provider};

//! The async runtime of the commands that need one.

use anyhow::Result;

/// Runs `work` on a new runtime.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    // The engine's client takes its TLS from here.
    let _ = rustls::crypto::CryptoProvider::install_default(
        (*crate::gateway::crypto_provider()).clone(),
    );
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_all().build()?;
    let result = runtime.block_on(work);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

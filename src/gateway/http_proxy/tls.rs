//! The certificate authority of one run. Only its sandboxes trust it, and its key is never stored.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::TlsAcceptor;

use crate::config::hosts::Host;
use crate::gateway::crypto_provider;

/// Without a limit, a wildcard rule would let a sandbox fill the cache.
const MAX_CACHED_HOSTS: usize = 256;
const DAY: Duration = Duration::from_secs(24 * 3600);

/// Issues the certificates with which the HTTP proxy reads TLS requests to read-only hosts.
pub struct CertificateAuthority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    acceptors: Mutex<HashMap<Host, TlsAcceptor>>,
}

impl CertificateAuthority {
    pub fn generate() -> Result<Self> {
        let mut params = parameters(Vec::new(), "ralphbox run authority")?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self {
            issuer: CertifiedIssuer::self_signed(params, KeyPair::generate()?)?,
            acceptors: Mutex::default(),
        })
    }

    /// The authority's own certificate, for sandboxes to trust.
    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// The server side of TLS, with a certificate for `host`.
    pub fn acceptor_for(&self, host: &Host) -> Result<TlsAcceptor> {
        let mut acceptors = self.acceptors.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(acceptor) = acceptors.get(host) {
            return Ok(acceptor.clone());
        }
        let mut params =
            parameters(vec![host.to_string().replace(['[', ']'], "")], "ralphbox gateway")?;
        // Python 3.13 refuses a certificate without these.
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = rustls::ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        let acceptor = TlsAcceptor::from(Arc::new(config));
        if acceptors.len() < MAX_CACHED_HOSTS {
            acceptors.insert(host.clone(), acceptor.clone());
        }
        Ok(acceptor)
    }
}

fn parameters(names: Vec<String>, subject: &str) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, subject);
    // The engine's clock may be far behind the host's after a laptop has slept.
    params.not_before = (SystemTime::now() - 30 * DAY).into();
    params.not_after = (SystemTime::now() + 365 * DAY).into();
    Ok(params)
}

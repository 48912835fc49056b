//! Which servers' certificates are trusted.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};

use crate::data::exit::{Failure, Result};

/// Built once and shared by every connection, since loading the system's roots takes milliseconds.
pub fn config(ca_cert: Option<&Path>, insecure: bool, http2: bool) -> Result<ClientConfig> {
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds quickly and links statically"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let unusable = |error| Failure::cannot_measure(format!("cannot set up TLS: {error}"));
    let named = ca_cert.map_or(Ok(Vec::new()), read_certificates)?;
    let roots = (!insecure)
        .then(|| rustls_platform_verifier::Verifier::new_with_extra_roots(named.clone(), provider.clone()))
        .transpose()
        .map_err(unusable)?;
    let mut config = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(unusable)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { roots, named, provider }))
        .with_no_client_auth();
    config.alpn_protocols = vec![if http2 { b"h2".to_vec() } else { b"http/1.1".to_vec() }];
    Ok(config)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let bad = |cause: String| Failure::usage(format!("--ca-cert {}: {cause}", path.display()));
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| bad(error.to_string()))?;
    if certificates.is_empty() {
        Err(bad("the file holds no PEM certificate".into()))
    } else {
        Ok(certificates)
    }
}

#[derive(Debug)]
struct Verifier {
    /// Absent under `--insecure`.
    roots: Option<rustls_platform_verifier::Verifier>,
    named: Vec<CertificateDer<'static>>,
    provider: Arc<CryptoProvider>,
}

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        // `openssl req -x509` marks a self-signed certificate as an authority, which no chain may end in.
        if self.named.iter().any(|named| named == certificate) {
            rustls::client::verify_server_name(&certificate.try_into()?, name)?;
            return Ok(ServerCertVerified::assertion());
        }
        roots.verify_server_cert(certificate, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

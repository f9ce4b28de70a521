//! TLS between nodes. A certificate only encrypts here. What proves that a peer is one is the cluster's
//! secret, in a handshake that is tied to this very TLS session, so nobody can sit in between.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::Socket;

/// The label of RFC 9266's channel binding.
const BINDING_LABEL: &[u8] = b"EXPORTER-Channel-Binding";
const PROTOCOL: &[u8] = b"dolerite-peer";

/// A value that is the same at both ends of one TLS session, and differs from that of any other session.
pub(super) type Binding = [u8; 32];

pub(super) struct Tls {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

impl Tls {
    /// Makes a certificate that lasts as long as the process.
    pub fn self_signed() -> io::Result<Self> {
        let signed = rcgen::generate_simple_self_signed([]).map_err(io::Error::other)?;
        let key = PrivatePkcs8KeyDer::from(signed.signing_key.serialize_der());
        #[expect(deprecated, reason = "the clients' ports use ring too")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .and_then(|builder| {
                (builder.with_no_client_auth())
                    .with_single_cert(vec![signed.cert.into()], key.into())
            });
        Self::new(&server.map_err(io::Error::other)?)
    }

    pub fn new(server: &ServerConfig) -> io::Result<Self> {
        let provider = server.crypto_provider().clone();
        let verifier = AnyCertificate(provider.signature_verification_algorithms);
        let builder = ClientConfig::builder_with_provider(provider);
        let builder = builder.with_protocol_versions(&[&rustls::version::TLS13]);
        let mut client = (builder.map_err(io::Error::other)?.dangerous())
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        let mut server = server.clone();
        client.alpn_protocols = vec![PROTOCOL.to_vec()];
        server.alpn_protocols = vec![PROTOCOL.to_vec()];
        Ok(Self {
            acceptor: Arc::new(server).into(),
            connector: Arc::new(client).into(),
        })
    }

    pub async fn connect(&self, socket: Socket) -> io::Result<(TlsStream<Socket>, Binding)> {
        let name = ServerName::from(socket.peer_addr()?.ip());
        let stream = self.connector.connect(name, socket).await?;
        let binding = (stream.get_ref().1).export_keying_material([0; 32], BINDING_LABEL, None);
        Ok((stream.into(), binding.map_err(io::Error::other)?))
    }

    pub async fn accept(&self, socket: Socket) -> io::Result<(TlsStream<Socket>, Binding)> {
        let stream = self.acceptor.accept(socket).await?;
        let binding = (stream.get_ref().1).export_keying_material([0; 32], BINDING_LABEL, None);
        Ok((stream.into(), binding.map_err(io::Error::other)?))
    }
}

#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _certificate: &CertificateDer<'_>,
        _chain: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

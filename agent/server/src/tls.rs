//! The server's certificate and the callers' authority. Their files are read again when they are needed, so a
//! new one takes effect with no restart and no watch.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_core::settings::Settings;
use holdfast_formats::access::User;
use holdfast_formats::{Invalid, invalid};
use holdfast_host::task::{Complaint, lock};
use holdfast_http::unjudged::Unjudged;
use holdfast_node::certificate::pair::{self, Pair, Purpose};
use holdfast_store::clock;
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsAcceptor;

/// The files are read at most this often, and a caller waits at most this long for them.
const FRESH: Duration = Duration::from_secs(1);

type Authority = Arc<dyn ClientCertVerifier>;

pub struct Tls {
    provider: Arc<CryptoProvider>,
    /// Certificates with their keys, of which the first that exists is served.
    pairs: Vec<(PathBuf, PathBuf)>,
    /// The folder and the host's name, where the pair is self-signed.
    own: Option<(PathBuf, String)>,
    authority: Option<PathBuf>,
    held: Mutex<Held>,
}

/// The last that could be read of each.
struct Held {
    pair: Option<Pair>,
    authority: Option<Authority>,
    /// `None` while they are being read.
    read_at: Option<Instant>,
    complaint: Complaint,
}

impl Tls {
    /// Blocks. A file that the settings name must be good.
    pub fn open(settings: &Settings, host: &str) -> Result<Arc<Self>, Invalid> {
        let server = &settings.server;
        let folder = &settings.certificates.folder;
        #[expect(deprecated, reason = "the provider with post-quantum algorithms is far larger")]
        let mut provider = rustls::crypto::ring::default_provider();
        provider.cipher_suites.retain(|it| it.tls13().is_some() || server.tls12_suites.contains(&it.suite().into()));
        let curves = &server.tls_curves;
        provider.kx_groups.retain(|it| curves.is_empty() || curves.contains(&u16::from(it.name()).into()));
        if provider.kx_groups.is_empty() {
            return Err(invalid!("tlsCurvePreferences needs one of 23 (P-256), 24 (P-384) and 29 (X25519)"));
        }
        let provider = Arc::new(provider);
        let authority = server.client_ca_file.as_ref().map(|path| authority(path, &provider)).transpose()?;
        let mut pair = server.tls_files.as_ref().map(|(chain, key)| Pair::read(chain, key)).transpose()?;
        let mut pairs = Vec::from_iter(server.tls_files.clone());
        let mut own = None;
        if settings.certificates.request_serving && settings.kubeconfig.is_some() {
            pairs.insert(0, (Purpose::Server.current(folder), Purpose::Server.current(folder)));
        } else if pair.is_none() {
            pair = Some(pair::self_signed(folder, host, clock::now())?);
            pairs.push(pair::self_signed_files(folder));
            own = Some((folder.clone(), host.into()));
        }
        let held = Mutex::new(Held { pair, authority, read_at: None, complaint: Complaint::default() });
        let tls = Self { provider, pairs, own, authority: server.client_ca_file.clone(), held };
        tls.read();
        Ok(Arc::new(tls))
    }

    fn read(&self) {
        let mut pair = self.pairs.iter().find(|(chain, _)| chain.exists()).map(|(chain, key)| Pair::read(chain, key));
        // It may have run out, or have been made by a wrong clock.
        let now = clock::now();
        let is_good = |it: &Pair| (it.leaf.not_before..it.leaf.not_after).contains(&now);
        if let (Some((folder, host)), Some(Ok(found))) = (&self.own, &pair)
            && !is_good(found)
        {
            let is_mended = lock(&self.held).pair.as_ref().is_some_and(is_good);
            pair = (!is_mended).then(|| pair::self_signed(folder, host, now));
        }
        let authority = self.authority.as_ref().map(|path| authority(path, &self.provider));
        let pair = pair.transpose();
        let authority = authority.transpose();
        let mut held = lock(&self.held);
        match pair.as_ref().err().or(authority.as_ref().err()) {
            Some(why) => held.complaint.raise(format!("the server keeps the certificates that it has: {why}")),
            None => drop(held.complaint.clear()),
        }
        held.pair = pair.ok().flatten().or(held.pair.take());
        held.authority = authority.ok().flatten().or(held.authority.take());
        held.read_at = Some(Instant::now());
    }

    async fn refresh(self: &Arc<Self>) {
        if lock(&self.held).read_at.take_if(|at| at.elapsed() >= FRESH).is_some() {
            let tls = self.clone();
            let _ = timeout(FRESH, tokio::task::spawn_blocking(move || tls.read())).await;
        }
    }

    /// `None` until the cluster has issued the first certificate.
    pub async fn acceptor(self: &Arc<Self>) -> Option<TlsAcceptor> {
        self.refresh().await;
        let held = lock(&self.held);
        let has_old = self.provider.cipher_suites.iter().any(|it| it.tls13().is_none());
        let versions = if has_old { rustls::ALL_VERSIONS } else { &[&rustls::version::TLS13] };
        let builder =
            ServerConfig::builder_with_provider(self.provider.clone()).with_protocol_versions(versions).ok()?;
        let builder = match held.authority.clone() {
            // The chain is left to `holder`.
            Some(authority) => builder.with_client_cert_verifier(Unjudged::new(authority.root_hint_subjects())),
            None => builder.with_no_client_auth(),
        };
        let signer = held.pair.as_ref()?.signer.clone();
        let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(signer)));
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Some(Arc::new(config).into())
    }

    /// Whose chain this is. It is judged at each request, as it may expire or lose its authority meanwhile.
    pub async fn holder(self: &Arc<Self>, chain: &[CertificateDer<'static>]) -> Result<Option<User>, Invalid> {
        let Some((leaf, rest)) = chain.split_first() else { return Ok(None) };
        self.refresh().await;
        let Some(authority) = lock(&self.held).authority.clone() else { return Ok(None) };
        authority.verify_client_cert(leaf, rest, clock::for_tls(clock::now())).map_err(Invalid::of)?;
        Ok(User::of_certificate(leaf)?.map(|(user, _)| user))
    }
}

fn authority(path: &Path, provider: &Arc<CryptoProvider>) -> Result<Authority, Invalid> {
    let builder = WebPkiClientVerifier::builder_with_provider(
        holdfast_http::pem::roots(path).map_err(Invalid::of)?.into(),
        provider.clone(),
    );
    builder.build().map_err(|error| invalid!("{}: {error}", path.display()))
}

//! From the kubeconfig to all that a connection needs. Once read, none of it needs the disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_formats::base64;
use holdfast_host::http_client::{Error, dial};
use holdfast_host::task::{lock, urgent};
use http::Uri;
use jiff::Timestamp;
use kube::client::ConfigExt;
use kube::client::middleware::AuthLayer;
use kube::config::Kubeconfig;
use rustls::ClientConfig;
use tokio::sync::Mutex;
use tower::BoxError;

use super::{LinkError, credential_plugin, trust};

/// How long a new connection waits for the kubeconfig before it goes by the last reading.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Route {
    pub server: Uri,
    pub server_name: Option<String>,
    /// The kubeconfig's `proxy-url`.
    pub proxy: Option<String>,
    pub tls: ClientConfig,
    pub auth: Option<AuthLayer>,
    /// When what a credential plugin gave runs out.
    expiry: Option<Timestamp>,
}

/// Reads one kubeconfig, one reading at a time, so a stalled disk holds one thread.
#[derive(Clone)]
pub struct Routes {
    kubeconfig: PathBuf,
    turn: Arc<Mutex<()>>,
    last: Arc<std::sync::Mutex<Option<Arc<Route>>>>,
}

/// What is changed in the kubeconfig's settings before they are used.
type Edit = Box<dyn FnOnce(&mut kube::Config) + Send>;

impl Routes {
    pub fn new(kubeconfig: PathBuf) -> Self {
        Self { kubeconfig, turn: Arc::default(), last: Arc::default() }
    }

    /// The route as the files have it now, or as they had it last if they cannot be read.
    pub async fn current(&self, edit: Edit) -> Result<Arc<Route>, LinkError> {
        let earlier = lock(&self.last).clone().filter(|it| !it.has_expired());
        let turn = match (self.turn.clone().try_lock_owned(), &earlier) {
            (Ok(turn), _) => turn,
            (Err(_), Some(earlier)) => return Ok(earlier.clone()),
            (Err(_), None) => self.turn.clone().lock_owned().await,
        };
        let kubeconfig = self.kubeconfig.clone();
        let last = self.last.clone();
        // A task of its own, so that a slow reading still serves the next connection.
        let reading = tokio::spawn(async move {
            let route = read(&kubeconfig, edit).await.map_err(|why| LinkError::Kubeconfig(kubeconfig, why))?;
            let route = lock(&last).insert(Arc::new(route)).clone();
            drop(turn);
            Ok(route)
        });
        let unread = |why: BoxError| LinkError::Kubeconfig(self.kubeconfig.clone(), why);
        let reading = async { reading.await.map_err(|error| unread(error.into()))? };
        let Some(earlier) = earlier else { return reading.await };
        let late = |_| Err(unread(format!("it was not read within {PATIENCE:?}").into()));
        Ok(tokio::time::timeout(PATIENCE, reading).await.unwrap_or_else(late).unwrap_or_else(|why| {
            tracing::warn!("connecting with the kubeconfig as it was last read: {why}");
            earlier
        }))
    }
}

/// Has the certificate and key in this file stand in for the kubeconfig's.
pub fn identify(config: &mut kube::Config, pem: Option<PathBuf>) {
    if let Some(pem) = pem.map(|path| path.to_string_lossy().into_owned()) {
        let user = &mut config.auth_info;
        (user.client_certificate_data, user.client_key_data) = (None, None);
        (user.client_certificate, user.client_key) = (Some(pem.clone()), Some(pem));
    }
}

async fn read(path: &Path, edit: Edit) -> Result<Route, BoxError> {
    let path = path.to_owned();
    let (mut config, proxy) = urgent(move || {
        let mut file = Kubeconfig::read_from(path)?;
        respell_data(&mut file);
        let proxy = named_proxy(&file);
        Ok::<_, BoxError>((kube::Config::try_from(file)?, proxy))
    })
    .await?;
    edit(&mut config);
    let expiry = credential_plugin::run(&mut config.auth_info).await?;
    urgent(move || {
        let mut tls = config.rustls_client_config()?;
        let auth = config.auth_layer()?;
        // kube passes over a file that it cannot read, and the node would then call as nobody.
        if let Some(file) = config.auth_info.client_certificate.filter(|_| !tls.client_auth_cert_resolver.has_certs()) {
            return Err(format!("cannot read the client certificate {file}, or its key").into());
        }
        trust::use_best_guess_of_time(&mut tls, config.root_cert.as_deref().filter(|_| !config.accept_invalid_certs))?;
        Ok(Route { server: config.cluster_url, server_name: config.tls_server_name, proxy, tls, auth, expiry })
    })
    .await
}

/// kube reads only base64 that is padded and on one line. The kubelet also reads what `base64` has wrapped.
fn respell_data(file: &mut Kubeconfig) {
    let respell = |text: &str| base64::decode(text).map_or(text.into(), |bytes| base64::encode(&bytes));
    for cluster in file.clusters.iter_mut().filter_map(|it| it.cluster.as_mut()) {
        cluster.certificate_authority_data = cluster.certificate_authority_data.as_deref().map(respell);
    }
    for user in file.auth_infos.iter_mut().filter_map(|it| it.auth_info.as_mut()) {
        user.client_certificate_data = user.client_certificate_data.as_deref().map(respell);
        user.client_key_data = serde_json::json!(user)["client-key-data"].as_str().map(|it| respell(it).into());
    }
}

impl Route {
    pub fn has_expired(&self) -> bool {
        self.expiry.is_some_and(|it| it <= holdfast_store::clock::now())
    }

    /// A stream to the server. The flag says whether it speaks HTTP/2, which is offered only with `multiplex`.
    pub async fn dial(&self, multiplex: bool) -> Result<(dial::Io, bool), Error> {
        let mut tls = self.tls.clone();
        tls.alpn_protocols = [b"h2".to_vec(), b"http/1.1".to_vec()].into_iter().skip(usize::from(!multiplex)).collect();
        let proxy = dial::proxy_for(&self.server, self.proxy.as_deref(), dial::environment)?;
        let io = dial::connect(&self.server, proxy.as_ref()).await?;
        match self.server.scheme_str() {
            Some("http") => Ok((io, false)),
            _ => dial::secure(io, &self.server, self.server_name.as_deref(), Arc::new(tls)).await,
        }
    }
}

/// The current cluster's own `proxy-url`. kube's reading of it mixes the environment in.
fn named_proxy(file: &Kubeconfig) -> Option<String> {
    let context = file.contexts.iter().find(|it| Some(&it.name) == file.current_context.as_ref())?.context.as_ref()?;
    let cluster = file.clusters.iter().find(|it| it.name == context.cluster)?.cluster.as_ref()?;
    cluster.proxy_url.clone().filter(|url| !url.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn certificates_in_wrapped_base64_are_read() {
        let made = rcgen::generate_simple_self_signed(["node".into()]).unwrap();
        let [certificate, key] = [made.cert.pem(), made.signing_key.serialize_pem()].map(|pem| {
            let mut text = base64::encode(pem.as_bytes());
            text.insert(76, '\n');
            text
        });
        let config = json!({"current-context": "x", "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": "https://a.test", "certificate-authority-data": certificate}}],
            "users": [{"name": "u", "user": {"client-certificate-data": certificate, "client-key-data": key}}]});
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        assert!(read(file.path(), Box::new(|_| ())).await.unwrap().tls.client_auth_cert_resolver.has_certs());
    }

    #[tokio::test]
    async fn a_kubeconfig_that_is_gone_or_never_answers_leaves_the_last_route() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("config");
        let host = |it: Arc<Route>| it.server.host().unwrap().to_owned();
        let routes = Routes::new(file.clone());
        let current = async || routes.current(Box::new(|_| ())).await.map(host);
        assert!(current().await.unwrap_err().to_string().contains("No such file"));
        for name in ["one.test", "two.test"] {
            let config = json!({"clusters": [{"name": "c", "cluster": {"server": format!("http://{name}")}}],
                "current-context": "x", "contexts": [{"name": "x", "context": {"cluster": "c"}}]});
            std::fs::write(&file, config.to_string()).unwrap();
            assert_eq!(current().await.unwrap(), name);
        }
        std::fs::remove_file(&file).unwrap();
        assert_eq!(current().await.unwrap(), "two.test");
        nix::unistd::mkfifo(&file, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert_eq!([current().await.unwrap(), current().await.unwrap()], ["two.test"; 2]);
        std::fs::write(&file, "").unwrap();
    }
}

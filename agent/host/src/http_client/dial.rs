//! From a URL to a byte stream: TCP, a proxy where one applies, and TLS.

use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use holdfast_formats::Invalid;
pub use holdfast_http::Io;
use http::Uri;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use kube::client::ConfigExt;
use nix::sys::socket::{setsockopt, sockopt};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tower::{BoxError, ServiceExt};

use super::{Error, url_host};

pub fn host_and_port(url: &Uri) -> (&str, u16) {
    let default = match url.scheme_str() {
        Some("https") => 443,
        Some("socks5" | "socks5h") => 1080,
        _ => 80,
    };
    (url.host().unwrap_or_default().trim_matches(['[', ']']), url.port_u16().unwrap_or(default))
}

/// The proxy for a URL. One that is named always applies; the environment's never applies to this host itself.
pub fn proxy_for(
    url: &Uri,
    named: Option<&str>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Intercept>, Invalid> {
    let either = |name: &str| {
        [name, &name.to_lowercase()].into_iter().find_map(|name| variable(name).filter(|it| !it.is_empty()))
    };
    let (host, port) = host_and_port(url);
    let local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
    let (proxy, exceptions) = match named {
        Some(named) => (named.to_owned(), String::new()),
        None => match either(if url.scheme_str() == Some("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" }) {
            Some(proxy) if !local => (proxy, either("NO_PROXY").unwrap_or_default()),
            _ => return Ok(None),
        },
    };
    // Go's programs also take `host:port` and `*.domain`, which the matcher does not.
    let suffix = format!(":{port}");
    let entries =
        exceptions.split(',').map(str::trim).map(|it| it.strip_suffix(&suffix).unwrap_or(it).trim_matches(['[', ']']));
    let entries: Vec<&str> = entries.map(|it| it.strip_prefix("*.").map_or(it, |_| &it[1..])).collect();
    if Matcher::builder().all(proxy.as_str()).build().intercept(url).is_none() {
        return Err("the proxy's URL is not an http, https or socks5 one".into());
    }
    let matcher = Matcher::builder().all(proxy).no(entries.join(",")).build();
    Ok(matcher.intercept(url).filter(|_| !entries.contains(&"*")))
}

pub fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// A TCP stream to the URL's host.
pub async fn connect(url: &Uri, proxy: Option<&Intercept>) -> Result<Io, Error> {
    let Some(proxy) = proxy else { return direct(url).await };
    let (host, port) = host_and_port(url);
    let target: Uri = format!("https://{}:{port}", url_host(host)).parse().map_err(Error::setup)?;
    let to_proxy = tower::service_fn(to_proxy as fn(Uri) -> _);
    let tunnel = if proxy.uri().scheme_str().is_some_and(|it| it.starts_with("socks")) {
        let mut socks = SocksV5::new(proxy.uri().clone(), to_proxy);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        call(socks, target)
    } else {
        let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
        if let Some(login) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(login.clone());
        }
        call(tunnel, target)
    };
    tunnel.await.map_err(|why| Error::Proxy(proxy.uri().to_string(), why))
}

/// Boxed, since the compiler cannot prove the connectors' own futures `Send` across an await.
fn call<S>(connector: S, target: Uri) -> BoxFuture<'static, Result<Io, BoxError>>
where
    S: tower::Service<Uri, Response = TokioIo<Io>, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    Box::pin(async { connector.oneshot(target).await.map(TokioIo::into_inner).map_err(Into::into) })
}

fn to_proxy(proxy: Uri) -> BoxFuture<'static, Result<TokioIo<Io>, Error>> {
    Box::pin(async move {
        let mut io = direct(&proxy).await?;
        if proxy.scheme_str() == Some("https") {
            io = secure(io, &proxy, None, client_tls(true)?).await?.0;
        }
        Ok(TokioIo::new(io))
    })
}

pub async fn direct(url: &Uri) -> Result<Io, Error> {
    let (host, port) = host_and_port(url);
    let failed = |source| Error::Dial { address: format!("{}:{port}", url_host(host)), source };
    let stream = TcpStream::connect((host, port)).await.map_err(failed)?;
    stream.set_nodelay(true).map_err(failed)?;
    // Over HTTP/1.1 nothing else would find that a watch's link has dropped in silence. This takes a minute.
    setsockopt(&stream, sockopt::KeepAlive, &true)
        .and_then(|()| setsockopt(&stream, sockopt::TcpKeepIdle, &30))
        .and_then(|()| setsockopt(&stream, sockopt::TcpKeepInterval, &10))
        .and_then(|()| setsockopt(&stream, sockopt::TcpKeepCount, &3))
        .map_err(|errno| failed(errno.into()))?;
    Ok(Box::new(stream))
}

/// Adds TLS. The flag says whether the server chose HTTP/2.
pub async fn secure(io: Io, url: &Uri, name: Option<&str>, tls: Arc<ClientConfig>) -> Result<(Io, bool), Error> {
    handshake(io, url, name, tls).await.map_err(Error::Tls)
}

/// The same, with the error that rustls gave.
async fn handshake(io: Io, url: &Uri, name: Option<&str>, tls: Arc<ClientConfig>) -> std::io::Result<(Io, bool)> {
    let name = ServerName::try_from(name.unwrap_or(host_and_port(url).0).to_owned()).map_err(std::io::Error::other)?;
    let stream = TlsConnector::from(tls).connect(name, io).await?;
    let multiplexed = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    Ok((Box::new(stream), multiplexed))
}

/// TLS that trusts the system's authorities, or that checks nothing, as a probe does.
pub fn client_tls(verify: bool) -> Result<Arc<ClientConfig>, Error> {
    let mut config = kube::Config::new(Uri::default());
    if !verify {
        (config.accept_invalid_certs, config.root_cert) = (true, Some(Vec::new()));
    }
    config.rustls_client_config().map(Arc::new).map_err(Error::setup)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxied(url: &str, named: Option<&str>, exceptions: &str) -> Option<String> {
        let variable = |name: &str| match name {
            "https_proxy" => Some("env.test:3128".to_owned()),
            "NO_PROXY" => Some(exceptions.to_owned()),
            _ => None,
        };
        proxy_for(&url.parse().unwrap(), named, variable).unwrap().map(|it| it.uri().host().unwrap().to_owned())
    }

    #[test]
    fn the_environments_proxy_has_exceptions_and_a_named_one_has_none() {
        for exceptions in ["10.0.0.0/8", "a, 10.1.2.3", "10.1.2.3:6443", "*"] {
            assert_eq!(proxied("https://10.1.2.3:6443", None, exceptions), None, "{exceptions}");
        }
        assert_eq!(proxied("https://api.shop.test", None, "*.shop.test"), None);
        assert_eq!(proxied("https://127.0.0.1:6443", None, ""), None);
        assert_eq!(proxied("https://10.1.2.3:6443", None, "10.1.2.3:443").unwrap(), "env.test");
        assert_eq!(proxied("https://10.1.2.3", Some("http://named.test"), "*").unwrap(), "named.test");
    }
}

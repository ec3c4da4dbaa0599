//! The settings of the HTTPS server, and of the node's certificates.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use holdfast_formats::{Invalid, duration, invalid};

use super::layers::Values;

/// The TLS 1.2 suites that can be offered, by Go's names and their numbers.
const SUITES: [(&str, u16); 8] = [
    ("TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", 0xc02b),
    ("TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", 0xc02c),
    ("TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", 0xc02f),
    ("TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384", 0xc030),
    ("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305", 0xcca8),
    ("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256", 0xcca8),
    ("TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305", 0xcca9),
    ("TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256", 0xcca9),
];

/// The other names that the kubelet takes: TLS 1.3's, which it always offers, and weak ones, which we never do.
const OTHER_SUITES: &str = "\
    TLS_AES_128_GCM_SHA256 TLS_AES_256_GCM_SHA384 TLS_CHACHA20_POLY1305_SHA256 \
    TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA256 TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA \
    TLS_ECDHE_ECDSA_WITH_RC4_128_SHA TLS_ECDHE_RSA_WITH_3DES_EDE_CBC_SHA TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA \
    TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256 TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA TLS_ECDHE_RSA_WITH_RC4_128_SHA \
    TLS_RSA_WITH_3DES_EDE_CBC_SHA TLS_RSA_WITH_AES_128_CBC_SHA TLS_RSA_WITH_AES_128_CBC_SHA256 \
    TLS_RSA_WITH_AES_128_GCM_SHA256 TLS_RSA_WITH_AES_256_CBC_SHA TLS_RSA_WITH_AES_256_GCM_SHA384 \
    TLS_RSA_WITH_RC4_128_SHA";

pub(super) const TLS_VERSIONS: &[&str] = &["", "VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13"];

/// Where the server listens, and whom it serves.
#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub https: Option<SocketAddr>,
    pub read_only: Option<SocketAddr>,
    /// A certificate and its key.
    pub tls_files: Option<(PathBuf, PathBuf)>,
    /// The numbers of the TLS 1.2 suites to offer. With none, only TLS 1.3 is spoken.
    pub tls12_suites: Vec<u16>,
    /// The groups for the exchange of keys, by their numbers in TLS. Empty allows all.
    pub tls_curves: Vec<u64>,
    pub client_ca_file: Option<PathBuf>,
    pub anonymous: bool,
    /// How long a token's review is remembered. `None` takes no tokens.
    pub token_ttl: Option<Duration>,
    pub authorization: Authorization,
    pub fine_grained: bool,
    pub pods_api: bool,
    pub debugging_handlers: bool,
    /// `None` sets no limit.
    pub stream_idle_timeout: Option<Duration>,
}

/// Who decides what a known caller may do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Authorization {
    AlwaysAllow,
    /// The API server, whose answers are remembered for this long.
    Webhook {
        allowed: Duration,
        denied: Duration,
    },
}

/// How the node comes by its certificates.
#[derive(Clone, Debug, PartialEq)]
pub struct Certificates {
    pub folder: PathBuf,
    pub bootstrap_kubeconfig: Option<PathBuf>,
    pub rotate_client: bool,
    pub request_serving: bool,
}

pub(super) fn cipher_suite(name: &str) -> Result<(), Invalid> {
    let known = SUITES.iter().map(|(name, _)| *name).chain(OTHER_SUITES.split(' ')).any(|known| known == name);
    if known { Ok(()) } else { Err(invalid!("{name:?} is not a cipher suite, such as {}", SUITES[0].0)) }
}

fn path(values: &Values, key: &str) -> Option<PathBuf> {
    Some(values.text(key)).filter(|text| !text.is_empty()).map(PathBuf::from)
}

pub(super) fn server(values: &Values) -> Server {
    let is_on = |key| values.get(key) == true;
    let span = |key| duration::parse(values.text(key)).unwrap_or_default();
    let address = |key| {
        let port = values.get(key).as_u64().and_then(|port| u16::try_from(port).ok()).filter(|port| *port != 0);
        values.text("address").parse::<IpAddr>().ok().zip(port).map(SocketAddr::from)
    };
    let named = values.get("tlsCipherSuites").as_array().filter(|names| !names.is_empty());
    let suites = SUITES.iter().filter(|(name, _)| named.is_none_or(|named| named.iter().any(|it| it == name)));
    let suites = suites.filter(|_| values.text("tlsMinVersion") != "VersionTLS13");
    let gates = values.get("featureGates");
    let is_open = |gate: &str| gates[gate].as_bool().or(gates["AllBeta"].as_bool()).unwrap_or(true);
    Server {
        https: address("port").filter(|_| is_on("enableServer")),
        read_only: address("readOnlyPort"),
        tls_files: path(values, "tlsCertFile").zip(path(values, "tlsPrivateKeyFile")),
        tls12_suites: suites.map(|(_, number)| *number).collect(),
        tls_curves: values
            .get("tlsCurvePreferences")
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|it| it.as_u64())
            .collect(),
        client_ca_file: path(values, "authentication.x509.clientCAFile"),
        anonymous: is_on("authentication.anonymous.enabled"),
        token_ttl: is_on("authentication.webhook.enabled").then(|| span("authentication.webhook.cacheTTL")),
        authorization: match values.text("authorization.mode") {
            "AlwaysAllow" => Authorization::AlwaysAllow,
            _ => Authorization::Webhook {
                allowed: span("authorization.webhook.cacheAuthorizedTTL"),
                denied: span("authorization.webhook.cacheUnauthorizedTTL"),
            },
        },
        fine_grained: is_open("KubeletFineGrainedAuthz"),
        pods_api: is_open("PodsAPI"),
        debugging_handlers: is_on("enableDebuggingHandlers"),
        stream_idle_timeout: Some(span("streamingConnectionIdleTimeout")).filter(|span| !span.is_zero()),
    }
}

pub(super) fn certificates(values: &Values) -> Certificates {
    Certificates {
        folder: values.text("--cert-dir").into(),
        bootstrap_kubeconfig: path(values, "--bootstrap-kubeconfig"),
        rotate_client: values.get("rotateCertificates") == true,
        request_serving: values.get("serverTLSBootstrap") == true,
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Error, Sources, resolve};
    use super::*;

    fn with(flags: &[(&'static str, &str)]) -> Result<Server, Error> {
        let flags = flags.iter().map(|(name, value)| (*name, vec![(*value).into()])).collect();
        resolve(&Sources { flags, ..Sources::default() }).map(|(settings, _)| settings.server)
    }

    #[test]
    fn with_no_configuration_the_node_is_open_to_nobody() {
        let server = with(&[]).unwrap();
        assert_eq!((server.anonymous, server.read_only, server.client_ca_file), (false, None, None));
    }

    #[test]
    fn a_list_with_no_suite_for_the_older_version_leaves_that_version_out() {
        let suites = |names| with(&[("tls-cipher-suites", names)]).unwrap().tls12_suites;
        assert_eq!(suites("TLS_RSA_WITH_RC4_128_SHA,TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305"), [0xcca8]);
        assert!(suites("TLS_RSA_WITH_RC4_128_SHA,TLS_AES_256_GCM_SHA384").is_empty());
    }

    #[test]
    fn either_gate_turns_the_narrow_rights_off() {
        for (gates, is_on) in
            [("KubeletFineGrainedAuthz=false", false), ("AllBeta=false", false), ("MemoryQoS=false", true)]
        {
            assert_eq!(with(&[("feature-gates", gates)]).unwrap().fine_grained, is_on, "{gates}");
        }
    }

    #[test]
    fn a_mistake_in_the_tls_settings_stops_the_start() {
        for flag in [("tls-cipher-suites", "AES"), ("tls-min-version", "1.3"), ("tls-private-key-file", "/key")] {
            assert_eq!(with(&[flag]).unwrap_err().place, format!("--{}", flag.0));
        }
    }
}

//! An UpstreamCluster, read and checked. No error quotes a credential.

use std::sync::Arc;

use holdfast_controller::custom;
use holdfast_formats::names::is_subdomain;
use holdfast_formats::{Invalid, invalid};
use holdfast_http::pem::authorities;
use holdfast_http::tls::{Identity, provider};
use holdfast_proxy::front::host_name;
use http::{HeaderValue, Uri};
use rustls::pki_types::ServerName;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use serde::Deserialize;
use serde_json::Value;

use super::limit::Schema;
use super::object::{Essence, GATES};
use super::rule::Rule;

pub struct Config {
    /// Its own, and then its aliases, in lower case.
    pub names: Vec<String>,
    pub spec: Spec,
    pub gates: Gates,
    /// One for each of the spec's servers.
    pub urls: Vec<Uri>,
    pub identity: Option<Identity>,
    pub verifier: Option<Arc<dyn ClientCertVerifier>>,
    pub tls: Option<(Arc<rustls::ClientConfig>, ServerName<'static>)>,
    /// The same, without the gateway's own certificate.
    pub anonymous_tls: Option<(Arc<rustls::ClientConfig>, ServerName<'static>)>,
    pub authorization: Option<HeaderValue>,
}

#[derive(Default)]
pub struct Gates {
    pub denies_all: bool,
    pub closes_connections: bool,
    pub is_local_only: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Spec {
    pub servers: Vec<Server>,
    pub client_config: Client,
    pub secure_serving: Serving,
    pub flow_control: FlowControl,
    logging: Logging,
    pub dispatch_policies: Vec<Policy>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    pub endpoint: String,
    pub disabled: bool,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Client {
    insecure: bool,
    pub secret_name: Option<String>,
    pub ca_data: String,
    pub bearer_token: String,
    pub cert_data: String,
    pub key_data: String,
    server_name: String,
    pub qps: u32,
    pub burst: u32,
    pub qps_divisor: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Serving {
    pub secret_name: Option<String>,
    pub cert_data: String,
    pub key_data: String,
    #[serde(rename = "clientCAData")]
    client_ca_data: String,
    server_names: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct FlowControl {
    pub flow_control_schemas: Vec<Schema>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Logging {
    mode: Mode,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Policy {
    strategy: String,
    #[serde(alias = "upsteamSubset")]
    pub upstream_subset: Vec<String>,
    pub flow_control_schema_name: String,
    log_mode: Mode,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "Value")]
struct Mode(Option<bool>);

impl TryFrom<Value> for Mode {
    type Error = &'static str;

    /// YAML makes booleans of the bare words.
    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match (value.as_bool(), value.as_str()) {
            (None, Some(word @ ("on" | "off" | ""))) => Ok(Self((!word.is_empty()).then_some(word == "on"))),
            (None, _) => Err("expected on or off"),
            (switch, _) => Ok(Self(switch)),
        }
    }
}

pub fn require(holds: bool, field: &str, why: &str) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(invalid!("{field}: {why}")) }
}

/// `None` where it is empty.
fn data<T>(field: &str, encoded: &str, read: impl FnOnce(Vec<u8>) -> Result<T, Invalid>) -> Result<Option<T>, Invalid> {
    let bytes = holdfast_formats::base64::decode(encoded).map_err(|_| invalid!("{field}: expected base64"))?;
    (!bytes.is_empty()).then(|| read(bytes).map_err(|why| invalid!("{field}: {why}"))).transpose()
}

fn pair(section: &str, chain: &str, key: &str) -> Result<Option<Identity>, Invalid> {
    match (data(&format!("{section}.certData"), chain, Ok)?, data(&format!("{section}.keyData"), key, Ok)?) {
        (None, None) => Ok(None),
        (chain, key) => Identity::from_pem(&chain.unwrap_or_default(), &key.unwrap_or_default())
            .map(Some)
            .map_err(|why| invalid!("{section}.certData and keyData: {why}")),
    }
}

fn gates(annotation: &str) -> Result<Gates, Invalid> {
    let mut gates = Gates::default();
    for pair in annotation.split(',').map(str::trim).filter(|it| !it.is_empty()) {
        let (name, value) = pair.split_once('=').unwrap_or((pair, "true"));
        match (name.trim(), value.trim().to_ascii_lowercase().parse::<bool>()) {
            ("DenyAllRequests", Ok(is_on)) => gates.denies_all = is_on,
            ("CloseConnectionWhenIdle", Ok(is_on)) => gates.closes_connections = is_on,
            ("GlobalRateLimiter", Ok(is_on)) => gates.is_local_only = !is_on,
            ("Tracing", Ok(_)) => {}
            _ => return Err(invalid!("the annotation {GATES}: {pair:?} is not a known gate with true or false")),
        }
    }
    Ok(gates)
}

impl Spec {
    pub fn read(object: &Essence) -> Result<Self, Invalid> {
        custom::read("spec", &object.spec)
    }

    fn urls(&self) -> Result<Vec<Uri>, Invalid> {
        require(!self.servers.is_empty(), "spec.servers", "expected at least one")?;
        let mut all = Vec::<Uri>::new();
        for (index, server) in self.servers.iter().enumerate() {
            let field = format!("spec.servers[{index}].endpoint");
            let is_plain = |it: &Uri| {
                let whole = it.port_u16().map_or(String::new(), |port| format!(":{port}"));
                let is_bare = it
                    .authority()
                    .is_some_and(|all| !all.host().is_empty() && all.as_str() == all.host().to_owned() + &whole);
                matches!(it.scheme_str(), Some("http" | "https")) && is_bare && it.path() == "/" && it.query().is_none()
            };
            let url = server
                .endpoint
                .parse()
                .ok()
                .filter(is_plain)
                .ok_or(invalid!("{field}: expected https://HOST:PORT or http://HOST:PORT"))?;
            require(all.iter().all(|it| it.scheme() == url.scheme()), &field, "all servers must have one scheme")?;
            require(!all.contains(&url), &field, "it is listed twice")?;
            all.push(url);
        }
        Ok(all)
    }

    fn check_policies(&self) -> Result<(), Invalid> {
        let schemas = &self.flow_control.flow_control_schemas;
        for (index, schema) in schemas.iter().enumerate() {
            let field = format!("spec.flowControl.flowControlSchemas[{index}]");
            require(
                schemas[..index].iter().all(|it| it.name != schema.name),
                &format!("{field}.name"),
                "another schema has it",
            )?;
            schema.check(&field)?;
        }
        require(!self.dispatch_policies.is_empty(), "spec.dispatchPolicies", "expected at least one")?;
        for (index, policy) in self.dispatch_policies.iter().enumerate() {
            let field = |name: &str| format!("spec.dispatchPolicies[{index}].{name}");
            let schema = &policy.flow_control_schema_name;
            require(matches!(&*policy.strategy, "" | "RoundRobin"), &field("strategy"), "only RoundRobin is known")?;
            for endpoint in &policy.upstream_subset {
                let is_listed = self.servers.iter().any(|it| it.endpoint == *endpoint);
                require(is_listed, &field("upstreamSubset"), &format!("{endpoint:?} is not among spec.servers"))?;
            }
            let is_known = schema.is_empty() || schemas.iter().any(|it| it.name == *schema);
            require(is_known, &field("flowControlSchemaName"), &format!("there is no schema {schema:?}"))?;
            require(!policy.rules.is_empty(), &field("rules"), "expected at least one")?;
            for (index, rule) in policy.rules.iter().enumerate() {
                let is_fit = rule.resources.iter().all(|it| !it.ends_with("/*"));
                require(is_fit, &field(&format!("rules[{index}].resources")), "a subresource cannot be *")?;
            }
        }
        Ok(())
    }

    pub fn logs(&self, policy: &Policy) -> bool {
        let modes = [self.logging.mode.0, policy.log_mode.0];
        modes.contains(&Some(true)) && !modes.contains(&Some(false))
    }
}

impl Config {
    /// `spec` is the object's, with its Secrets filled in.
    pub fn new(object: &Essence, spec: Spec) -> Result<Self, Invalid> {
        let client = &spec.client_config;
        let serving = &spec.secure_serving;
        let urls = spec.urls()?;
        spec.check_policies()?;
        let mut names = vec![host_name(object.name())];
        names.extend(serving.server_names.iter().map(|it| host_name(it)));
        for (index, name) in names.iter().enumerate() {
            let field = if index == 0 { "metadata.name" } else { "spec.secureServing.serverNames" };
            require(
                is_subdomain(name) && name.parse::<std::net::IpAddr>().is_err(),
                field,
                &format!("{name:?} is not a host's name"),
            )?;
        }
        let verifier = data("spec.secureServing.clientCAData", &serving.client_ca_data, |pem| {
            WebPkiClientVerifier::builder_with_provider(authorities(&pem).map_err(Invalid::of)?.into(), provider())
                .build()
                .map_err(Invalid::of)
        })?;
        let authorization = data("spec.clientConfig.bearerToken", &client.bearer_token, |token| {
            let mut value =
                HeaderValue::from_bytes(&[b"Bearer ", token.trim_ascii()].concat()).map_err(|_| "not a token")?;
            value.set_sensitive(true);
            Ok(value)
        })?;
        require(client.qps == 0 || client.burst >= client.qps, "spec.clientConfig.burst", "must be at least qps")?;
        let roots = data("spec.clientConfig.caData", &client.ca_data, |pem| authorities(&pem).map_err(Invalid::of))?;
        let own = pair("spec.clientConfig", &client.cert_data, &client.key_data)?;
        let mut tls = None;
        let mut anonymous_tls = None;
        if urls.iter().any(|it| it.scheme_str() == Some("https")) {
            require(roots.is_some() || client.insecure, "spec.clientConfig.caData", "https needs it, or insecure")?;
            require(
                own.is_some() || authorization.is_some(),
                "spec.clientConfig",
                "https needs secretName, bearerToken, or certData and keyData",
            )?;
            let name = ServerName::try_from(
                if client.server_name.is_empty() { &names[0] } else { &client.server_name }.clone(),
            );
            let name = name.map_err(|error| invalid!("spec.clientConfig.serverName: {error}"))?;
            let roots = roots.filter(|_| !client.insecure);
            anonymous_tls =
                Some((holdfast_proxy::tls::client(roots.clone(), None).map_err(Invalid::of)?, name.clone()));
            tls = Some((holdfast_proxy::tls::client(roots, own.as_ref()).map_err(Invalid::of)?, name));
        }
        let identity = pair("spec.secureServing", &serving.cert_data, &serving.key_data)?;
        let gates = gates(object.gates())?;
        Ok(Self { names, spec, gates, urls, identity, verifier, tls, anonymous_tls, authorization })
    }

    /// If not, its servers take whoever reaches them, and only impersonation keeps a caller from having all rights.
    pub fn has_credentials(&self) -> bool {
        self.tls.is_some() || self.authorization.is_some()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(object: &Value) -> Result<Config, Invalid> {
        let object = Essence::deserialize(object).unwrap();
        Config::new(&object, Spec::read(&object)?)
    }

    #[test]
    fn what_is_wrong_is_refused_by_its_field() {
        let policy = |key: &str, value: Value| json!([{"rules": [{}], key: value}]);
        let schema = |fields: Value| json!({"flowControlSchemas": [fields]});
        let bucket = json!({"qps": 5, "burst": 5});
        let secure = json!([{"endpoint": "https://a:1"}]);
        for (section, value, field) in [
            ("servers", json!(null), "spec.servers:"),
            ("servers", json!([{"endpoint": "a:1"}]), "spec.servers[0].endpoint"),
            ("servers", json!([{"endpoint": "http://a:99999"}]), "spec.servers[0].endpoint"),
            ("servers", json!([{"endpoint": "http://a:1"}, {"endpoint": "https://a:2"}]), "spec.servers[1].endpoint"),
            ("servers", secure, "spec.clientConfig.caData"),
            ("clientConfig", json!({"bearerToken": "a secret!"}), "spec.clientConfig.bearerToken"),
            ("clientConfig", json!({"qps": -1}), "spec.clientConfig.qps"),
            ("clientConfig", json!({"qps": 2, "burst": 1}), "spec.clientConfig.burst"),
            ("secureServing", json!({"certData": "c2VjcmV0"}), "spec.secureServing.certData"),
            ("secureServing", json!({"clientCAData": "c2VjcmV0"}), "spec.secureServing.clientCAData"),
            ("secureServing", json!({"serverNames": ["10.0.0.1"]}), "spec.secureServing.serverNames"),
            ("logging", json!({"mode": "loud"}), "spec.logging.mode"),
            ("flowControl", schema(json!({"name": "a"})), "spec.flowControl.flowControlSchemas[0]:"),
            (
                "flowControl",
                schema(json!({"name": "a", "exempt": {}, "tokenBucket": bucket})),
                "spec.flowControl.flowControlSchemas[0]:",
            ),
            (
                "flowControl",
                schema(json!({"name": "a", "tokenBucket": {"qps": 5}})),
                "spec.flowControl.flowControlSchemas[0].tokenBucket",
            ),
            (
                "flowControl",
                schema(json!({"name": "a", "exempt": {}, "globalTokenBucket": bucket})),
                "spec.flowControl.flowControlSchemas[0].globalTokenBucket",
            ),
            ("dispatchPolicies", policy("strategy", json!("Random")), "spec.dispatchPolicies[0].strategy"),
            (
                "dispatchPolicies",
                policy("upstreamSubset", json!(["x"])),
                "spec.dispatchPolicies[0].upstreamSubset: \"x\"",
            ),
            (
                "dispatchPolicies",
                policy("upsteamSubset", json!(["x"])),
                "spec.dispatchPolicies[0].upstreamSubset: \"x\"",
            ),
            (
                "dispatchPolicies",
                policy("flowControlSchemaName", json!("x")),
                "spec.dispatchPolicies[0].flowControlSchemaName",
            ),
            (
                "dispatchPolicies",
                policy("rules", json!([{"resources": ["pods/*"]}])),
                "spec.dispatchPolicies[0].rules[0].resources",
            ),
            ("dispatchPolicies", policy("rules", json!([{"verb": ["get"]}])), "spec.dispatchPolicies[0].rules[0].verb"),
        ] {
            let spec = json!({"servers": [{"endpoint": "http://a:1"}], "dispatchPolicies": [{"rules": [{}]}]});
            let mut object = json!({"metadata": {"name": "east.example"}, "spec": spec});
            assert!(read(&object).is_ok());
            object["spec"][section] = value;
            let why = read(&object).err().unwrap();
            assert!(why.to_string().starts_with(field) && !why.to_string().contains("secret"), "{why}");
        }
    }
}

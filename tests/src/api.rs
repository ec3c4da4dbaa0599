//! An administrator's blocking client of the API server, over JSON values.

use std::fs;
use std::path::Path;

use serde_json::Value;
use ureq::http::Request;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::shell::PATIENCE;
use crate::world::CLOUD_IP;

/// Paths are those of the API, such as `/api/v1/nodes/node-1`.
pub struct Api {
    http: ureq::Agent,
    token: String,
}

/// The API server's URL.
pub fn server() -> String {
    format!("https://{CLOUD_IP}:6443")
}

impl Api {
    /// A client that trusts this authority and presents this token.
    pub fn new(authority: &Path, token: &str) -> Self {
        #[expect(deprecated, reason = "it is the agent's provider, and a second one would be built into both")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let roots = RootCerts::new_with_certs(&[Certificate::from_pem(&fs::read(authority).unwrap()).unwrap()]);
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(roots).build())
            .http_status_as_error(false)
            .max_idle_connections_per_host(16)
            .max_idle_connections(16)
            .timeout_global(Some(PATIENCE));
        Self { http: config.build().into(), token: token.into() }
    }

    /// One request, whatever its status. A PATCH is a merge patch, and a body that is not JSON comes as a string.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<(u16, Value), ureq::Error> {
        let request = Request::builder()
            .method(method)
            .uri(server() + path)
            .header("authorization", format!("Bearer {}", self.token))
            .header(
                "content-type",
                if method == "PATCH" { "application/merge-patch+json" } else { "application/json" },
            );
        let mut response = match body {
            Value::Null => self.http.run(request.body(())?),
            _ => self.http.run(request.body(body.to_string())?),
        }?;
        let text = response.body_mut().read_to_string()?;
        Ok((response.status().as_u16(), serde_json::from_str(&text).unwrap_or(Value::String(text))))
    }

    /// The events of a watch, for as long as the server keeps it open.
    pub fn watch(&self, path: &str) -> impl Iterator<Item = Value> + use<> {
        self.watch_from(path, "")
    }

    /// The same from a resource version on.
    pub fn watch_from(&self, path: &str, version: &str) -> impl Iterator<Item = Value> + use<> {
        let request =
            self.http.get(format!("{}{path}?watch=1&timeoutSeconds=86400&resourceVersion={version}", server()));
        let request = request.header("authorization", format!("Bearer {}", self.token));
        let body = request.config().timeout_global(None).build().call().unwrap().into_body().into_reader();
        serde_json::Deserializer::from_reader(std::io::BufReader::new(body)).into_iter().map_while(Result::ok)
    }

    #[track_caller]
    fn expect(&self, method: &str, path: &str, body: &Value) -> Value {
        match self.request(method, path, body) {
            Ok((200..300, answer)) => answer,
            Ok((404, _)) if matches!(method, "GET" | "DELETE") => Value::Null,
            other => panic!("{method} {path}: {other:?}"),
        }
    }

    /// The object, or null where there is none.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.expect("GET", path, &Value::Null)
    }

    /// Creates an object and returns it as stored.
    #[track_caller]
    pub fn create(&self, object: &Value) -> Value {
        self.expect("POST", &collection(object), object)
    }

    /// Applies a merge patch.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        self.expect("PATCH", path, patch)
    }

    /// Asks for an object's deletion, and does not wait for it.
    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.expect("DELETE", path, &Value::Null);
    }
}

/// The path of an object that has its `apiVersion`, `kind` and name.
pub fn path_of(object: &Value) -> String {
    format!("{}/{}", collection(object), text(&object["metadata"]["name"]))
}

fn collection(object: &Value) -> String {
    let group = match text(&object["apiVersion"]) {
        "v1" => "/api/v1".to_owned(),
        other => format!("/apis/{other}"),
    };
    let scope = object["metadata"]["namespace"].as_str().map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    let kind = text(&object["kind"]).to_lowercase();
    let plural = match kind.strip_suffix('y') {
        Some(stem) => format!("{stem}ies"),
        None if kind.ends_with("ss") => kind + "es",
        None => kind + "s",
    };
    format!("{group}{scope}/{plural}")
}

/// A string value, or the empty string for anything else.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// An array's items, or none for anything else.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

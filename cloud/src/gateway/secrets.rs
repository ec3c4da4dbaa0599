//! Fills in an UpstreamCluster's credentials from the Secrets that it names, so that reading it gives none away.

use std::collections::BTreeMap;

use holdfast_formats::{Invalid, base64, invalid};
use k8s_openapi::ByteString;

use super::config::{Client, Serving, Spec};

pub type Data = BTreeMap<String, ByteString>;

/// Gives a Secret's data by its name, or why it cannot.
pub type Find<'a> = &'a dyn Fn(&str) -> Result<Data, Invalid>;

pub fn names_any(spec: &Spec) -> bool {
    spec.client_config.secret_name.is_some() || spec.secure_serving.secret_name.is_some()
}

/// Returns the Secrets' data. A field that the object has goes before the Secret's.
pub fn fill(spec: &mut Spec, find: Find) -> Result<[Data; 2], Invalid> {
    let Client { secret_name, bearer_token, cert_data, key_data, ca_data, .. } = &mut spec.client_config;
    let fields = [(bearer_token, "token"), (cert_data, "tls.crt"), (key_data, "tls.key"), (ca_data, "ca.crt")];
    let client = fill_section("clientConfig", secret_name, fields, find)?;
    let Serving { secret_name, cert_data, key_data, .. } = &mut spec.secure_serving;
    let serving = fill_section("secureServing", secret_name, [(cert_data, "tls.crt"), (key_data, "tls.key")], find)?;
    Ok([client, serving])
}

fn fill_section<'a>(
    section: &str,
    secret: &Option<String>,
    fields: impl IntoIterator<Item = (&'a mut String, &'a str)>,
    find: Find,
) -> Result<Data, Invalid> {
    let Some(secret) = secret else { return Ok(Data::new()) };
    let data = find(secret).map_err(|why| invalid!("spec.{section}.secretName: {why}"))?;
    for (field, key) in fields.into_iter().filter(|it| it.0.is_empty()) {
        *field = data.get(key).map(|it| base64::encode(&it.0)).unwrap_or_default();
    }
    Ok(data)
}

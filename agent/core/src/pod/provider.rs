//! Credential provider plugins: programs that turn an image's name into a login for its registry.

use std::time::Duration;

use holdfast_formats::duration::parse as parse_duration;
use holdfast_formats::{Invalid, invalid};
use serde::Deserialize;
use serde_json::{Value, json};

use super::entitlement::{Holder, Source};
use super::image::{self, Login};
use crate::model::{Header, Strings, api_enum};

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Provider {
    /// Its program's name in the plugin folder.
    pub name: String,
    match_images: Vec<String>,
    default_cache_duration: String,
    api_version: String,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub env: Vec<Header>,
    /// Where it is given a token of the pod that pulls.
    #[serde(default)]
    pub token_attributes: Option<TokenAttributes>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TokenAttributes {
    pub service_account_token_audience: String,
    #[serde(default)]
    cache_type: CacheType,
    #[serde(default)]
    require_service_account: bool,
    #[serde(default)]
    required_service_account_annotation_keys: Vec<String>,
    #[serde(default)]
    optional_service_account_annotation_keys: Vec<String>,
}

api_enum! {
    /// What an answer holds for. Each pull has a token of its own, so one for a token never serves again.
    pub enum CacheType { Token, ServiceAccount }
}

/// The service account of the pod that pulls.
#[derive(Clone, Default)]
pub struct Account {
    pub holder: Holder,
    pub annotations: Strings,
    /// By audience.
    pub tokens: Strings,
}

/// For whom a plugin is run. An answer serves again only for the same.
#[derive(Clone, Default, PartialEq)]
pub struct Caller {
    source: Source,
    annotations: Strings,
}

/// A plugin's answer, which may serve again for a while.
pub struct Answer {
    /// The image, the registry, or nothing where it serves every image.
    scope: Option<String>,
    caller: Caller,
    auths: Vec<u8>,
    pub lasts: Duration,
}

/// Reads a `CredentialProviderConfig`.
pub fn read(document: &Value) -> Result<Vec<Provider>, Invalid> {
    if document["kind"] != "CredentialProviderConfig" {
        return Err("kind: expected \"CredentialProviderConfig\"".into());
    }
    let all: Vec<Provider> = serde_path_to_error::deserialize(&document["providers"]).map_err(|error| {
        invalid!("providers{}: {}", error.path().to_string().trim_start_matches('.'), error.inner())
    })?;
    for (index, it) in all.iter().enumerate() {
        if it.name.contains('/') || !holdfast_formats::names::is_inside(&it.name) {
            return Err(invalid!("providers[{index}].name: must be a file's name"));
        }
        parse_duration(&it.default_cache_duration)
            .map_err(|why| invalid!("providers[{index}].defaultCacheDuration: {why}"))?;
    }
    Ok(all)
}

impl Provider {
    pub fn serves(&self, image: &str) -> bool {
        self.match_images.iter().any(|pattern| image::fits(pattern, image))
    }

    /// `None` where it is not to be run for a pod with this account, or with none.
    pub fn caller(&self, account: Option<&Account>) -> Option<Caller> {
        let (wanted, account) = match (&self.token_attributes, account) {
            (Some(wanted), Some(account)) => (wanted, account),
            (Some(wanted), None) if wanted.require_service_account => return None,
            _ => return Some(Caller::default()),
        };
        let pair = |key: &String| Some((key.clone(), account.annotations.get(key)?.clone()));
        let mut annotations: Strings =
            wanted.required_service_account_annotation_keys.iter().map(pair).collect::<Option<_>>()?;
        annotations.extend(wanted.optional_service_account_annotation_keys.iter().filter_map(pair));
        Some(Caller { source: Source::Account(account.holder.clone()), annotations })
    }

    pub fn request(&self, image: &str, caller: &Caller, account: Option<&Account>) -> Value {
        let mut request = json!({"apiVersion": self.api_version, "kind": "CredentialProviderRequest", "image": image::repository(image)});
        if let Some((wanted, account)) = self.token_attributes.as_ref().zip(account) {
            request["serviceAccountToken"] = json!(account.tokens.get(&wanted.service_account_token_audience));
            request["serviceAccountAnnotations"] = json!(caller.annotations);
        }
        request
    }

    /// The error never quotes the output, which holds passwords.
    pub fn answer(&self, image: &str, caller: Caller, output: &[u8]) -> Result<Answer, Invalid> {
        let response: Value = serde_json::from_slice(output).map_err(|_| "its output is not JSON")?;
        if response["kind"] != "CredentialProviderResponse" || response["apiVersion"] != self.api_version.as_str() {
            return Err(invalid!("its output is not a CredentialProviderResponse of {}", self.api_version));
        }
        let scope = match response["cacheKeyType"].as_str() {
            Some("Image") => Some(image::repository(image)),
            Some("Registry") => image::repository(image).split('/').next().map(str::to_owned),
            Some("Global") => None,
            _ => return Err("its cacheKeyType is not Image, Registry or Global".into()),
        };
        let lasts = parse_duration(response["cacheDuration"].as_str().unwrap_or(&self.default_cache_duration))
            .unwrap_or_default();
        let is_per_token = self.token_attributes.as_ref().is_some_and(|it| it.cache_type == CacheType::Token);
        let lasts = if is_per_token && caller != Caller::default() { Duration::ZERO } else { lasts };
        Ok(Answer { scope, caller, auths: response["auth"].to_string().into_bytes(), lasts })
    }
}

impl Answer {
    pub fn covers(&self, image: &str, caller: &Caller) -> bool {
        let name = image::repository(image);
        self.caller == *caller
            && self.scope.as_deref().is_none_or(|scope| scope == name || name.split('/').next() == Some(scope))
    }

    pub fn logins(&self, image: &str) -> Vec<Login> {
        image::logins_in([(self.auths.as_slice(), self.caller.source.clone())].into_iter(), image)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(name: &str) -> Value {
        let provider =
            json!({"name": name, "matchImages": ["*.example"], "defaultCacheDuration": "1m", "apiVersion": "v"});
        json!({"kind": "CredentialProviderConfig", "providers": [provider]})
    }

    #[test]
    fn an_answer_serves_again_only_within_its_scope() {
        let provider = &read(&config("login")).unwrap()[0];
        for (scope, expected) in
            [("Image", [true, false, false]), ("Registry", [true, true, false]), ("Global", [true; 3])]
        {
            let output = json!({"kind": "CredentialProviderResponse", "apiVersion": "v", "cacheKeyType": scope});
            let answer = provider.answer("a.example/app:1", Caller::default(), output.to_string().as_bytes()).unwrap();
            assert_eq!(
                ["a.example/app:2", "a.example/other", "b.example/app"].map(|it| answer.covers(it, &Caller::default())),
                expected
            );
            assert_eq!(answer.lasts, Duration::from_secs(60));
        }
    }

    fn with_tokens(attributes: Value) -> Provider {
        let mut config = config("login");
        config["providers"][0]["tokenAttributes"] = attributes;
        config["providers"][0]["tokenAttributes"]["serviceAccountTokenAudience"] = "registry".into();
        read(&config).unwrap().remove(0)
    }

    fn account(name: &str) -> Account {
        let annotations = [("role", "reader"), ("other", "private")].map(|(key, it)| (key.into(), it.into())).into();
        let holder = Holder { name: name.into(), ..Holder::default() };
        Account { holder, annotations, tokens: [("registry".into(), "t".into())].into() }
    }

    #[test]
    fn a_provider_is_run_only_with_the_account_and_the_annotations_that_it_requires() {
        let till = account("till");
        let runs =
            |attributes: Value| [None, Some(&till)].map(|it| with_tokens(attributes.clone()).caller(it).is_some());
        assert_eq!(runs(json!({})), [true, true]);
        assert_eq!(runs(json!({"requireServiceAccount": true})), [false, true]);
        assert_eq!(
            runs(json!({"requireServiceAccount": true, "requiredServiceAccountAnnotationKeys": ["x"]})),
            [false; 2]
        );
        let provider = with_tokens(json!({"optionalServiceAccountAnnotationKeys": ["role", "absent"]}));
        let request = provider.request("a.example/app", &provider.caller(Some(&till)).unwrap(), Some(&till));
        assert_eq!(request["serviceAccountToken"], "t");
        assert_eq!(request["serviceAccountAnnotations"], json!({"role": "reader"}));
    }

    #[test]
    fn an_answer_for_one_account_serves_no_other() {
        let output = json!({"kind": "CredentialProviderResponse", "apiVersion": "v", "cacheKeyType": "Global"});
        for (cache, seconds) in [("ServiceAccount", 60), ("Token", 0)] {
            let provider = with_tokens(json!({"cacheType": cache}));
            let callers =
                [Some(account("till")), Some(account("other")), None].map(|it| provider.caller(it.as_ref()).unwrap());
            let answer = provider.answer("a.example/app", callers[0].clone(), output.to_string().as_bytes()).unwrap();
            assert_eq!(callers.map(|it| answer.covers("a.example/app", &it)), [true, false, false]);
            assert_eq!(answer.lasts.as_secs(), seconds);
        }
    }

    #[test]
    fn a_name_cannot_leave_the_plugin_folder() {
        assert_eq!(read(&config("../sh")).unwrap_err(), "providers[0].name: must be a file's name".into());
    }
}

//! Credential provider plugins: programs that turn an image's name into a login for its registry.

use std::time::Duration;

use holdfast_formats::duration::parse as parse_duration;
use holdfast_formats::{Invalid, invalid};
use serde::Deserialize;
use serde_json::{Value, json};

use super::image::{self, Login};
use crate::model::Header;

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
    #[serde(default)]
    token_attributes: Value,
}

/// A plugin's answer, which may serve again for a while.
pub struct Answer {
    /// The image, the registry, or nothing where it serves every image.
    scope: Option<String>,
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
    /// What it is denied, since no provider is given a pod's token.
    pub fn lack(&self) -> Option<String> {
        let outcome = if self.needs_token() { "is never run" } else { "is run without a service account token" };
        let name = &self.name;
        self.token_attributes
            .is_object()
            .then(|| format!("credential provider {name} {outcome}: tokenAttributes is not honoured"))
    }

    fn needs_token(&self) -> bool {
        self.token_attributes["requireServiceAccount"] == true
    }

    pub fn serves(&self, image: &str) -> bool {
        !self.needs_token() && self.match_images.iter().any(|pattern| image::fits(pattern, image))
    }

    pub fn request(&self, image: &str) -> Value {
        json!({"apiVersion": self.api_version, "kind": "CredentialProviderRequest", "image": image::repository(image)})
    }

    /// The error never quotes the output, which holds passwords.
    pub fn answer(&self, image: &str, output: &[u8]) -> Result<Answer, Invalid> {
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
        Ok(Answer { scope, auths: response["auth"].to_string().into_bytes(), lasts })
    }
}

impl Answer {
    pub fn covers(&self, image: &str) -> bool {
        let name = image::repository(image);
        self.scope.as_deref().is_none_or(|scope| scope == name || name.split('/').next() == Some(scope))
    }

    pub fn logins(&self, image: &str) -> Vec<Login> {
        image::logins_in([self.auths.as_slice()].into_iter(), image)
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
            let answer = provider.answer("a.example/app:1", output.to_string().as_bytes()).unwrap();
            assert_eq!(["a.example/app:2", "a.example/other", "b.example/app"].map(|it| answer.covers(it)), expected);
            assert_eq!(answer.lasts, Duration::from_secs(60));
        }
    }

    #[test]
    fn a_provider_that_would_like_a_token_runs_and_one_that_needs_it_does_not() {
        for needs in [false, true] {
            let mut config = config("login");
            config["providers"][0]["tokenAttributes"] = json!({"requireServiceAccount": needs});
            let provider = &read(&config).unwrap()[0];
            assert_eq!((provider.serves("a.example/app"), provider.lack().is_some()), (!needs, true));
        }
    }

    #[test]
    fn a_name_cannot_leave_the_plugin_folder() {
        assert_eq!(read(&config("../sh")).unwrap_err(), "providers[0].name: must be a file's name".into());
    }
}

//! The certificate in a kubeconfig, and the kubeconfig that enrolment writes. Everything here blocks.

use std::path::Path;

use holdfast_formats::{Invalid, invalid};
use holdfast_host::http_client::explain;
use holdfast_sys::file::{make_folder, write_durably};
use kube::config::Kubeconfig;
use serde_json::{Value, json};

use super::pair::read_pem;

/// The cluster and the user of a kubeconfig's current context, with absolute paths.
pub struct Context {
    cluster: Value,
    user: Value,
}

/// A certificate and its key, in PEM.
pub struct Texts {
    pub chain: Vec<u8>,
    pub key: Vec<u8>,
}

impl Context {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let in_file = |why: String| invalid!("{}: {why}", path.display());
        let absolute = std::path::absolute(path).map_err(|error| in_file(error.to_string()))?;
        let file = Kubeconfig::read_from(absolute).map_err(|error| in_file(explain(&error)))?;
        let context = file.contexts.iter().find(|it| Some(&it.name) == file.current_context.as_ref());
        let context =
            context.and_then(|it| it.context.as_ref()).ok_or_else(|| in_file("has no current context".into()))?;
        let cluster = file.clusters.iter().find(|it| it.name == context.cluster).and_then(|it| it.cluster.as_ref());
        let cluster = cluster.ok_or_else(|| in_file(format!("has no cluster {:?}", context.cluster)))?;
        let user = file.auth_infos.iter().find(|it| Some(&it.name) == context.user.as_ref());
        Ok(Self { cluster: json!(cluster), user: json!(user.and_then(|it| it.auth_info.as_ref())) })
    }

    /// `None` where the user is known by something other than a certificate.
    pub fn certificate(&self) -> Result<Option<Texts>, Invalid> {
        let pem = |field: &str| match (self.user[format!("{field}-data")].as_str(), self.user[field].as_str()) {
            (Some(data), _) => {
                holdfast_formats::base64::decode(data).map(Some).map_err(|_| invalid!("{field}-data: not base64"))
            }
            (None, path) => path.map(|path| read_pem(Path::new(path)).map_err(Invalid::of)).transpose(),
        };
        Ok(pem("client-certificate")?.zip(pem("client-key")?).map(|(chain, key)| Texts { chain, key }))
    }

    /// Writes a kubeconfig for the same cluster, whose user is the certificate and key in `pem`.
    pub fn write_for(&self, pem: &Path, path: &Path) -> Result<(), Invalid> {
        let pem = std::path::absolute(pem).map_err(Invalid::of)?;
        let pem = scalar(&pem.to_string_lossy().into());
        let mut lines = vec!["apiVersion: v1\nkind: Config\nclusters:\n- name: default-cluster\n  cluster:".to_owned()];
        let fields = self.cluster.as_object().into_iter().flatten();
        lines.extend(fields.map(|(key, value)| format!("    {key}: {}", scalar(value))));
        lines.extend([
            "users:\n- name: default-auth\n  user:".into(),
            format!("    client-certificate: {pem}\n    client-key: {pem}"),
            "contexts:\n- name: default-context\n  context:".into(),
            "    cluster: default-cluster\n    namespace: default\n    user: default-auth".into(),
            "current-context: default-context\n".into(),
        ]);
        make_folder(path.parent().unwrap_or(path), 0o755)
            .and_then(|()| write_durably(path, lines.join("\n").as_bytes(), 0o600))
            .map_err(Invalid::of)
    }
}

/// JSON is YAML, but scripts cut paths and URLs out of this file, and expect no quotes round them.
fn scalar(value: &Value) -> String {
    let is_plain = |text: &&str| {
        ["/", "https://", "LS0t"].iter().any(|start| text.starts_with(start))
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/:._+=-".contains(&byte))
            && !text.ends_with(':')
    };
    value.as_str().filter(is_plain).map_or_else(|| value.to_string(), String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_written_kubeconfig_keeps_the_cluster_and_any_path_but_not_the_token() {
        let folder = tempfile::tempdir().unwrap();
        let bootstrap = folder.path().join("bootstrap");
        let written = folder.path().join("new/kubelet.conf");
        let cluster = json!({"server": "https://[fd00::1]:6443", "certificate-authority": "ca.crt",
            "proxy-url": "https://proxy.test:3128", "tls-server-name": "true", "disable-compression": true});
        let file = json!({"clusters": [{"name": "c", "cluster": cluster}], "current-context": "x",
            "users": [{"name": "u", "user": {"token": "secret"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}]});
        std::fs::write(&bootstrap, file.to_string()).unwrap();
        let before = Context::read(&bootstrap).unwrap();
        assert_eq!(before.cluster["certificate-authority"], json!(folder.path().join("ca.crt")));
        for pem in ["/pki/a.pem", "/a: b #c\n\"d\"/é.pem"] {
            before.write_for(Path::new(pem), &written).unwrap();
            let after = Context::read(&written).unwrap();
            assert_eq!(after.cluster, before.cluster);
            assert_eq!(after.user, json!({"client-certificate": pem, "client-key": pem}));
        }
    }
}

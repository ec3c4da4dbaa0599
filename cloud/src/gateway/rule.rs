//! Which requests a rule matches.

use holdfast_formats::access::User;
use holdfast_formats::api_request::Attributes;
use serde::Deserialize;

use super::user;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Rule {
    verbs: Vec<String>,
    api_groups: Vec<String>,
    pub resources: Vec<String>,
    resource_names: Vec<String>,
    users: Vec<String>,
    service_accounts: Vec<Account>,
    user_groups: Vec<String>,
    #[serde(rename = "nonResourceURLs")]
    non_resource_urls: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Account {
    namespace: String,
    name: String,
}

/// `names` says whether an entry names the request. `None` for an empty list.
fn admits(list: &[String], names: impl Fn(&str) -> bool) -> Option<bool> {
    let mut plain = list.iter().filter(|it| !it.starts_with('-')).peekable();
    match plain.peek() {
        Some(_) => Some(plain.any(|it| it == "*" || names(it))),
        None => (!list.is_empty()).then(|| !list.iter().any(|it| it == "-*" || names(&it[1..]))),
    }
}

fn is_like(pattern: &str, text: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == text, |prefix| text.starts_with(prefix))
}

impl Rule {
    pub fn matches(&self, user: &User, request: &Attributes) -> bool {
        let account = user::account(user);
        let is_account = self.service_accounts.iter().any(|it| account == Some((&it.namespace, &it.name)));
        let is_user = admits(&self.users, |it| is_like(it, &user.name)).unwrap_or(self.service_accounts.is_empty());
        let is_of_target = request.resource.as_ref().map_or_else(
            || self.non_resource_urls.iter().any(|it| is_like(it, &request.path)),
            |asked| {
                let names = |entry: &str| match entry.split_once('/') {
                    Some((plural, part)) => {
                        !part.is_empty() && part == asked.subresource && (plural == "*" || plural == asked.plural)
                    }
                    None => entry == asked.plural && asked.subresource.is_empty(),
                };
                admits(&self.api_groups, |it| it == asked.group) == Some(true)
                    && admits(&self.resources, names) == Some(true)
                    && admits(&self.resource_names, |it| it == asked.name) != Some(false)
            },
        );
        admits(&self.verbs, |it| it == request.verb) == Some(true)
            && (is_user || is_account)
            && admits(&self.user_groups, |it| user.groups.iter().any(|group| group == it)) != Some(false)
            && is_of_target
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// KubeGateway's table, by its design, and then the cases that its text adds.
    #[test]
    fn each_row_of_the_matching_table_holds() {
        let log = "/api/v1/namespaces/a/pods/web/log";
        let pods = "/api/v1/pods";
        let services = "/api/v1/services";
        let accounts = json!([{"namespace": "ci", "name": "bot"}]);
        let bot = "system:serviceaccount:ci:bot";
        for (fields, path, user, expected) in [
            (json!({"resources": ["pods"]}), pods, "alice", true),
            (json!({"resources": ["pods"]}), log, "alice", false),
            (json!({"resources": ["*/status"]}), "/api/v1/nodes/a/status", "alice", true),
            (json!({"resources": ["*/status"]}), "/api/v1/nodes", "alice", false),
            (json!({"resources": ["-pods"]}), log, "alice", true),
            (json!({"resources": ["-pods", "-deployments"]}), services, "alice", true),
            (json!({"resources": ["-pods", "-deployments"]}), pods, "alice", false),
            (json!({"resources": ["-pods", "deployments"]}), "/apis/apps/v1/deployments", "alice", true),
            (json!({"resources": ["-pods", "deployments"]}), services, "alice", false),
            (json!({"verbs": ["*", "-get"]}), "/api/v1/nodes/a", "alice", true),
            (json!({"verbs": []}), "/api/v1/nodes/a", "alice", false),
            (json!({"resourceNames": ["web"]}), pods, "alice", false),
            (json!({"serviceAccounts": accounts}), pods, "alice", false),
            (json!({"serviceAccounts": accounts, "users": ["alice"]}), pods, "alice", true),
            (json!({"serviceAccounts": accounts, "users": ["alice"]}), pods, bot, true),
            (json!({"userGroups": ["-ops"]}), pods, "alice", false),
            (json!({"nonResourceURLs": ["/healthz/*"]}), "/healthz/etcd", "alice", true),
            (json!({"nonResourceURLs": ["/healthz/*"]}), "/healthz", "alice", false),
            (json!({"resources": ["*"], "nonResourceURLs": []}), "/version", "alice", false),
            (json!({"resources": ["pods/log"], "resourceNames": ["web"]}), log, "alice", true),
            (json!({"apiGroups": [""]}), "/apis/apps/v1/deployments", "alice", false),
            (json!({"apiGroups": []}), pods, "alice", false),
            (json!({"users": ["system:*"]}), pods, bot, true),
            (json!({"users": ["-alice"], "userGroups": ["dev"]}), pods, bot, true),
            (json!({"serviceAccounts": [{"namespace": "ci"}, {"namespace": "*", "name": "*"}]}), pods, bot, false),
        ] {
            let mut rule = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "nonResourceURLs": ["*"]});
            rule.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            let user = User { name: user.into(), groups: vec!["ops".into(), "dev".into()], ..User::default() };
            let request = Attributes::parse("GET", path, "").unwrap();
            assert_eq!(Rule::deserialize(rule).unwrap().matches(&user, &request), expected, "{fields} {path} {user:?}");
        }
    }
}

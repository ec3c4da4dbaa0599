//! What a request asks for, and under which keys its answer is kept.

use std::time::Duration;

use holdfast_formats::api_request::{ResourcePath, is_on, is_plain, terms};

use super::encoding::Encoding;
use super::identity::{Identity, Key};

const MAX_FORMS: usize = 8;
/// A request with a longer query only passes.
const MAX_PAIRS: usize = 64;
/// These change when or how an answer comes, and not what it holds.
const INCIDENTAL: [&str; 10] = [
    "allowWatchBookmarks",
    "continue",
    "limit",
    "pretty",
    "resourceVersion",
    "resourceVersionMatch",
    "sendInitialEvents",
    "timeout",
    "timeoutSeconds",
    "watch",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Discovery,
    /// A read whose answer is not kept, such as a log.
    Passing,
    Write,
}

/// The `resourceVersion` that a request names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Since {
    /// None, or `0`: a watch begins with the present state.
    Start,
    Version(u64),
    /// One that the node gave with a pod's status, which the API server has never held.
    Marked(u64),
    Unreadable,
}

/// One of the media types that a caller accepts.
#[derive(Clone, Debug, PartialEq)]
pub struct Form {
    media: String,
    /// Parameters such as `as=Table`, in order. Empty for the objects themselves.
    view: String,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub verb: Verb,
    /// `/api/v1` or `/apis/GROUP/VERSION`; for discovery, the whole path.
    root: String,
    namespace: String,
    resource: String,
    /// With its subresource, if any.
    name: String,
    /// The selectors and whatever else may change the answer.
    options: Vec<(String, String)>,
    pub forms: Vec<Form>,
    pub since: Since,
    /// It wants that very version, and none later.
    pub is_exact: bool,
    /// The token of the page before.
    pub continues: String,
    /// A watch's `sendInitialEvents`.
    pub initial_events: Option<bool>,
    pub timeout: Option<Duration>,
}

impl Form {
    fn parse(range: &str) -> Self {
        let mut parts = range.split(';').map(str::trim);
        let media = match parts.next().unwrap_or_default() {
            "" | "*/*" | "application/*" => Encoding::Json.media().into(),
            media => media.to_lowercase(),
        };
        // A list and its watch name the same view differently.
        let parts = parts.map(|it| if it == "as=PartialObjectMetadataList" { "as=PartialObjectMetadata" } else { it });
        let mut view: Vec<_> =
            parts.filter(|it| !matches!(it.split('=').next(), Some("" | "q" | "stream" | "charset"))).collect();
        view.sort_unstable();
        Self { media, view: view.join(";") }
    }

    pub fn is_plain(&self) -> bool {
        self.view.is_empty()
    }

    pub fn is_table(&self) -> bool {
        self.view.split(';').any(|it| it == "as=Table")
    }
}

impl Request {
    pub fn parse(method: &str, path: &str, query: &str, accept: &str) -> Self {
        let pairs: Vec<(String, String)> =
            form_urlencoded::parse(query.as_bytes()).into_owned().take(MAX_PAIRS).collect();
        let first = |name: &str| pairs.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str());
        let flag = |name| first(name).map(is_on);
        let parts: Vec<&str> = path.strip_suffix('/').unwrap_or(path).split('/').collect();
        let below_slash = parts.strip_prefix(&[""]).and_then(ResourcePath::of);
        let (root, old_verb, namespace, rest) = match below_slash {
            Some(it) => (&parts[..=it.root.len()], it.verb, it.namespace, it.rest),
            None => (&parts[..], None, "", &[][..]),
        };
        let is_odd = !is_plain(path, query) || pairs.len() == MAX_PAIRS;
        let verb = match rest {
            _ if !matches!(method, "GET" | "HEAD" | "OPTIONS") => Verb::Write,
            _ if method != "GET" || is_odd => Verb::Passing,
            [_] if old_verb.map_or(flag("watch") == Some(true), |it| it == "watch") => Verb::Watch,
            _ if old_verb.is_some() => Verb::Passing,
            [] if matches!(root, ["", "api" | "apis" | "openapi" | "version", ..]) => Verb::Discovery,
            [_] => Verb::List,
            [_, _] | [_, _, "status" | "scale"] => Verb::Get,
            _ => Verb::Passing,
        };
        let since = match first("resourceVersion").unwrap_or_default() {
            "" | "0" => Since::Start,
            text if text.starts_with('0') => text.parse().map_or(Since::Unreadable, Since::Marked),
            text => text.parse().map_or(Since::Unreadable, Since::Version),
        };
        let is_page_of_version = matches!(since, Since::Version(_)) && first("limit").is_some_and(|it| it != "0");
        let mut options: Vec<_> = pairs.iter().filter(|(key, _)| !INCIDENTAL.contains(&&**key)).cloned().collect();
        // Where one is repeated the first counts, so their order stays.
        options.sort_by(|one, other| one.0.cmp(&other.0));
        options.dedup_by(|later, earlier| later.0 == earlier.0 && later.0.ends_with("Selector"));
        options.retain_mut(|(key, value)| {
            if key.ends_with("Selector") {
                *value = terms(value, true).join(",");
            }
            !(key.ends_with("Selector") && value.is_empty())
        });
        Self {
            verb,
            root: root.join("/"),
            namespace: namespace.into(),
            resource: rest.first().copied().unwrap_or_default().into(),
            name: rest.get(1..).unwrap_or_default().join("/"),
            options,
            forms: accept.split(',').take(MAX_FORMS).map(Form::parse).collect(),
            since,
            is_exact: first("resourceVersionMatch").map_or(is_page_of_version, |it| it == "Exact"),
            continues: first("continue").unwrap_or_default().into(),
            initial_events: flag("sendInitialEvents"),
            timeout: first("timeoutSeconds")
                .and_then(|it| it.parse().ok())
                .filter(|it| *it > 0)
                .map(Duration::from_secs),
        }
    }

    fn path(&self, namespace: &str, name: &str) -> String {
        let scope = if namespace.is_empty() { "" } else { "namespaces" };
        let parts = [&self.root, scope, namespace, &self.resource, name];
        parts.into_iter().filter(|it| !it.is_empty()).collect::<Vec<_>>().join("/")
    }

    fn query(&self) -> String {
        form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.options).finish()
    }

    /// A list and its watches share a key.
    pub fn key(&self, caller: &Identity, form: &Form) -> Key {
        caller.key([&self.path(&self.namespace, &self.name), &self.query(), &format!("{};{}", form.media, form.view)])
    }

    /// The form in which an answer of this `Content-Type` came.
    pub fn form_of(&self, media: &str) -> Option<&Form> {
        self.forms.iter().find(|it| Encoding::of(&it.media) == Encoding::of(media))
    }

    /// For a get: the lists that may hold its object.
    pub fn lists(&self, caller: &Identity, form: &Form) -> Vec<Key> {
        let mut scopes = vec![self.namespace.as_str(), ""];
        scopes.dedup();
        scopes.retain(|_| self.verb == Verb::Get && self.options.is_empty() && !form.is_table());
        scopes.iter().map(|it| caller.key([&self.path(it, ""), "", &format!("{};{}", form.media, form.view)])).collect()
    }

    /// For a get: its object's name in a list.
    pub fn item_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// For a watch: the path with its query, and the `Accept`, of the list that it follows.
    pub fn as_list(&self, form: &Form) -> (String, String) {
        let view = form.view.replace("as=PartialObjectMetadata", "as=PartialObjectMetadataList");
        let accept = if form.is_plain() { form.media.clone() } else { format!("{};{view}", form.media) };
        (format!("{}?{}", self.path(&self.namespace, ""), self.query()), accept)
    }

    pub fn is_for_pods(&self) -> bool {
        self.root == "/api/v1" && self.resource == "pods"
    }

    /// Whether it lists or watches Endpoints or EndpointSlices as whole objects.
    pub fn is_for_endpoints(&self) -> bool {
        matches!(
            (&*self.root, &*self.resource),
            ("/api/v1", "endpoints") | ("/apis/discovery.k8s.io/v1", "endpointslices")
        ) && matches!(self.verb, Verb::List | Verb::Watch)
            && self.forms.first().is_some_and(Form::is_plain)
    }

    pub(super) fn field_terms(&self) -> impl Iterator<Item = &str> {
        self.options.iter().filter(|(key, _)| key == "fieldSelector").flat_map(|(_, value)| terms(value, true))
    }
}

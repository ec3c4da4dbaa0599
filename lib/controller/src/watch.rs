//! Lists a collection, and then tells of each change, through any outage.

use futures_util::StreamExt;
use holdfast_http::explain;
use kube::api::{ApiResource, DynamicObject};
use kube_runtime::WatchStreamExt;
use kube_runtime::watcher::{self, Config, Event, watcher};
use serde_json::{Value, json};

use crate::api::{Api, Kind, title};
use crate::part::Complaints;

/// A page is held whole, and JSON in memory is many times its text.
const PAGE: u32 = 100;

/// Each may be empty.
#[derive(Clone, Default)]
pub struct Selection {
    pub namespace: String,
    pub labels: String,
    pub fields: String,
}

/// Objects go by their [`title`].
pub enum Change<T> {
    Listed(Vec<(String, T)>),
    Put(String, T),
    Deleted(String),
    /// `is_absent` says that the API server has no such kind. Any other failure has been logged.
    Failed {
        why: String,
        is_absent: bool,
    },
}

/// Never returns. `read` makes what is kept of an object.
pub async fn follow<T>(
    api: Api,
    kind: Kind,
    selection: Selection,
    read: impl Fn(Value) -> T,
    mut on: impl FnMut(Change<T>),
) {
    let (group, version) = kind.api_version.split_once('/').unwrap_or(("", kind.api_version));
    let [group, version, api_version, name, plural] =
        [group, version, kind.api_version, kind.name, kind.plural].map(String::from);
    let resource = ApiResource { group, version, api_version, kind: name, plural };
    let collection = match selection.namespace.as_str() {
        "" => kube::Api::<DynamicObject>::all_with(api.0, &resource),
        namespace => kube::Api::namespaced_with(api.0, namespace, &resource),
    };
    let config = Config::default().labels(&selection.labels).fields(&selection.fields).page_size(PAGE);
    let mut events = watcher(collection, config).default_backoff().boxed();
    let (mut listed, mut complaints) = (Vec::new(), Complaints::default());
    while let Some(event) = events.next().await {
        let read = |object: DynamicObject| {
            let object = json!(object);
            (title(&object), read(object))
        };
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(one)) => listed.push(read(one)),
            Ok(Event::InitDone) => {
                on(Change::Listed(std::mem::take(&mut listed)));
                complaints.set([]);
            }
            Ok(Event::Apply(one)) => {
                let (title, one) = read(one);
                on(Change::Put(title, one));
            }
            Ok(Event::Delete(one)) => on(Change::Deleted(title(&json!(one)))),
            Err(error) => {
                let is_absent =
                    matches!(&error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404);
                let why = format!("cannot follow the {}: {}", kind.plural, explain(&error));
                complaints.set((!is_absent).then(|| why.clone()));
                on(Change::Failed { why, is_absent });
            }
        }
    }
}

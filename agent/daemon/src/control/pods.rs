//! The pod that a request names.

use holdfast_core::pod::lookup::{self, Name};
use holdfast_core::server::Query;
use holdfast_core::server::route::PodName;
use holdfast_server::reply::Refusal;
use holdfast_state::pods::PodView;

use super::Handles;

/// By the query's `pod` and `namespace`, as a person typed them.
pub fn find(handles: &Handles, query: &Query) -> Result<PodView, Refusal> {
    let views = handles.pods.all();
    let known: Vec<Name> =
        views.iter().map(|it| Name { namespace: &it.pod.metadata.namespace, name: &it.pod.metadata.name }).collect();
    let typed = query.first("pod").unwrap_or_default();
    let Name { namespace, name } =
        lookup::find(typed, query.first("namespace"), &handles.node.name, &known).map_err(Refusal::not_found)?;
    holdfast_server::pods::find(&handles.server, PodName { namespace, name, uid: None })
}

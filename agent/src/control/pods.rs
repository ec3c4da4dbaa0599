//! The pod that a request names.

use holdfast_core::pod::lookup::{self, Name};
use holdfast_core::server::Query;
use holdfast_core::server::route::PodName;

use super::Handles;
use crate::server::reply::Refusal;
use crate::state::pods::Post;

/// By the query's `pod` and `namespace`, as a person typed them.
pub fn find(handles: &Handles, query: &Query) -> Result<Post, Refusal> {
    let posts = handles.pods.all();
    let known: Vec<Name> =
        posts.iter().map(|it| Name { namespace: &it.pod.metadata.namespace, name: &it.pod.metadata.name }).collect();
    let typed = query.first("pod").unwrap_or_default();
    let Name { namespace, name } =
        lookup::find(typed, query.first("namespace"), &handles.node.name, &known).map_err(Refusal::not_found)?;
    crate::server::pods::find(&handles.server, PodName { namespace, name, uid: None })
}

//! The pod that a request names.

use holdfast_core::pod::lookup::{self, Name};
use holdfast_core::server::Query;
use holdfast_core::server::route::PodName;

use crate::agent::Agent;
use crate::pod::board::Post;
use crate::server::reply::Refusal;

/// By the query's `pod` and `namespace`, as a person typed them.
pub fn find(agent: &Agent, query: &Query) -> Result<Post, Refusal> {
    let posts = agent.board.all();
    let known: Vec<Name> =
        posts.iter().map(|it| Name { namespace: &it.pod.metadata.namespace, name: &it.pod.metadata.name }).collect();
    let typed = query.first("pod").unwrap_or_default();
    let Name { namespace, name } =
        lookup::find(typed, query.first("namespace"), &agent.name, &known).map_err(Refusal::not_found)?;
    crate::server::pods::find(agent, PodName { namespace, name, uid: None })
}

//! The level of the running agent's log.

use holdfast_core::server::Query;
use holdfast_host::logging;
use holdfast_server::reply::{Refusal, Reply};

pub fn get() -> Result<Reply, Refusal> {
    super::json(&serde_json::json!({"level": logging::level()}))
}

pub fn set(query: &Query) -> Result<Reply, Refusal> {
    logging::set_level(query.first("level").unwrap_or_default()).map_err(Refusal::bad)?;
    get()
}

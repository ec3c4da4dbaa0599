//! A cluster as it is served: its configuration, and what outlasts a change of that.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use holdfast_proxy::{Body, Failure};
use http::request::Parts;
use http::{Request, Response, StatusCode};

use super::config::Config;
use super::limit::Meter;
use super::metrics::Metrics;
use super::refusal::Refusal;
use super::review::Reviews;
use super::server::Server;

#[derive(Default)]
pub struct Clusters {
    pub all: BTreeMap<String, Arc<Cluster>>,
    /// With the aliases.
    pub by_host: HashMap<String, Arc<Cluster>>,
}

pub struct Cluster {
    pub config: Arc<Config>,
    /// Those that are not disabled.
    pub servers: Vec<Arc<Server>>,
    /// One for each policy.
    pub rings: Vec<Ring>,
    /// For the gateway's own requests.
    pub everyone: Ring,
    /// One for each schema.
    pub meters: Vec<Arc<Meter>>,
    pub reviews: Arc<Reviews>,
    pub metrics: Arc<Mutex<Metrics>>,
}

/// Servers that take turns.
pub struct Ring {
    servers: Vec<Arc<Server>>,
    turn: AtomicUsize,
}

impl Clusters {
    pub fn after<'a>(&self, configs: impl Iterator<Item = &'a Arc<Config>>) -> Self {
        let cluster = |config: &Arc<Config>| match self.all.get(&config.names[0]) {
            Some(old) if Arc::ptr_eq(&old.config, config) => old.clone(),
            old => Arc::new(Cluster::new(config.clone(), old.map(|it| &**it))),
        };
        let all = BTreeMap::from_iter(configs.map(|it| (it.names[0].clone(), cluster(it))));
        let by_host =
            all.values().flat_map(|it| it.config.names.iter().map(|name| (name.clone(), it.clone()))).collect();
        Self { all, by_host }
    }
}

impl Cluster {
    fn new(config: Arc<Config>, old: Option<&Self>) -> Self {
        let spec = &config.spec;
        let same_client = old.filter(|it| it.config.spec.client_config == config.spec.client_config);
        let kept = |url: &http::Uri| same_client?.servers.iter().find(|it| it.url == *url).cloned();
        let enabled = spec.servers.iter().zip(&config.urls).filter(|it| !it.0.disabled);
        let named = Vec::from_iter(
            enabled.filter_map(|(it, url)| Some((&it.endpoint, kept(url).or_else(|| Server::start(url, &config))?))),
        );
        let ring = |subset: &[String]| {
            let servers = named.iter().filter(|it| subset.is_empty() || subset.contains(it.0)).map(|it| it.1.clone());
            Ring { servers: servers.collect(), turn: AtomicUsize::default() }
        };
        let meter = |name: &String| {
            let at = old?.config.spec.flow_control.flow_control_schemas.iter().position(|it| it.name == *name)?;
            old?.meters.get(at).cloned()
        };
        // With other servers or other credentials, it may be another cluster under the old name.
        let reviews =
            same_client.filter(|_| config.urls.iter().any(|it| kept(it).is_some())).map(|it| it.reviews.clone());
        Self {
            servers: ring(&[]).servers,
            rings: spec.dispatch_policies.iter().map(|it| ring(&it.upstream_subset)).collect(),
            everyone: ring(&[]),
            meters: spec
                .flow_control
                .flow_control_schemas
                .iter()
                .map(|it| meter(&it.name).unwrap_or_default())
                .collect(),
            reviews: reviews.unwrap_or_default(),
            metrics: old.map(|it| it.metrics.clone()).unwrap_or_default(),
            config: config.clone(),
        }
    }
}

impl Ring {
    /// The servers to try, starting with the one whose turn it is.
    fn order(&self) -> Vec<&Arc<Server>> {
        let ranked = Vec::from_iter(self.servers.iter().filter_map(|it| Some((it.rank()?, it))));
        let best = ranked.iter().map(|it| it.0).max();
        let mut all = Vec::from_iter(ranked.into_iter().filter(|it| Some(it.0) == best).map(|it| it.1));
        let first = self.turn.fetch_add(1, Relaxed) % all.len().max(1);
        all.rotate_left(first);
        all
    }

    fn none() -> Refusal {
        Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "no API server is healthy")
    }

    /// To one server, whatever comes of it.
    pub async fn send_once(&self, request: Request<Body>) -> Result<(Response<Body>, &Arc<Server>), Refusal> {
        let server = *self.order().first().ok_or_else(Self::none)?;
        Ok((server.send(request).await.map_err(|it| Refusal::new(StatusCode::BAD_GATEWAY, it.why))?, server))
    }

    /// To each in turn, until one answers. Unless it `may_pause`, an answer counts from the first piece of its body.
    pub async fn send_safe(
        &self,
        head: Parts,
        body: &str,
        may_pause: bool,
    ) -> Result<(Response<Body>, &Arc<Server>), Refusal> {
        let mut order = self.order();
        let mut last = None;
        // A lone server is tried twice, as it may only have closed a connection.
        order.extend(order.first().copied().filter(|_| order.len() == 1));
        for server in order {
            last = Some(match server.send(Request::from_parts(head.clone(), Body::of(body.to_owned()))).await {
                Ok(mut response) => match if may_pause { Ok(()) } else { response.body_mut().begin().await } {
                    Ok(()) => return Ok((response, server)),
                    Err(error) => error.to_string(),
                },
                Err(Failure { why, .. }) => why,
            });
        }
        Err(last.map_or_else(Self::none, |why| Refusal::new(StatusCode::BAD_GATEWAY, why)))
    }
}

//! One IngressRoute by itself: what it would serve or delegate, or why it is invalid.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_formats::{Invalid, invalid};
use holdfast_http::pem::authorities;
use http::uri::{Authority, PathAndQuery};
use rustls::pki_types::ServerName;

use super::backends::Backends;
use super::build::Objects;
use super::{Link, Route, Target, Tls};
use crate::objects::route::{self, Delegate, HealthCheck, Spec, Strategy};
use crate::objects::{Protocol, namespace_of};
use crate::path;

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RETRIES: u32 = 10;

pub struct Checked {
    /// Each with its prefix.
    pub routes: Vec<(String, Step<Route>)>,
    pub tcp: Option<Step<Box<[Target]>>>,
}

pub enum Step<T> {
    Serve(T),
    /// To `NAMESPACE/NAME`.
    Delegate(String),
}

pub struct Checker<'a, 'b> {
    pub objects: &'a Objects,
    pub backends: &'b mut Backends<'a>,
    pub namespace: &'a str,
    pub spec: &'a Spec,
    /// Of each Service's port that it has named so far.
    pub strategies: BTreeMap<(&'a str, i64), Strategy>,
}

impl Checked {
    pub fn delegates(&self) -> impl Iterator<Item = &String> {
        self.routes.iter().filter_map(|it| it.1.delegate()).chain(self.tcp.iter().filter_map(Step::delegate))
    }
}

impl<T> Step<T> {
    fn delegate(&self) -> Option<&String> {
        if let Self::Delegate(title) = self { Some(title) } else { None }
    }
}

/// `None` for `infinity`, and for what cannot be read.
fn duration(text: &str, default: Option<Duration>) -> Option<Duration> {
    let time = if matches!(text, "" | "0") {
        Duration::ZERO
    } else {
        text.parse::<jiff::SignedDuration>().ok()?.try_into().ok()?
    };
    if time.is_zero() { default } else { Some(time) }
}

fn normal(field: &str, text: &str) -> Result<String, Invalid> {
    path::normal(text).map(String::from).ok_or_else(|| invalid!("{field} {text:?} is not a path that starts with /"))
}

fn health(check: &HealthCheck) -> Result<Box<HealthCheck>, Invalid> {
    let or = |value, default| if value == 0 { default } else { value };
    let host = if check.host.is_empty() { "contour-envoy-healthcheck" } else { &check.host };
    if !check.path.starts_with('/') || check.path.parse::<PathAndQuery>().is_err() || host.parse::<Authority>().is_err()
    {
        return Err("healthCheck needs a path that starts with /, and a host that is a name".into());
    }
    Ok(Box::new(HealthCheck {
        path: check.path.clone(),
        host: host.into(),
        interval_seconds: or(check.interval_seconds, 10),
        timeout_seconds: or(check.timeout_seconds, 2),
        unhealthy_threshold_count: or(check.unhealthy_threshold_count, 3),
        healthy_threshold_count: or(check.healthy_threshold_count, 2),
    }))
}

pub fn not_opted_in(namespace: &str) -> String {
    format!("namespace {namespace} has no RoleBinding that gives the ingress the ClusterRole holdfast:ingress-secrets")
}

impl Objects {
    /// The Secret's `NAMESPACE/NAME`, if an object of this namespace may serve it.
    pub fn certificate(&self, namespace: &str, named: &str) -> Result<String, Invalid> {
        let title = if named.contains('/') { named.into() } else { format!("{namespace}/{named}") };
        let mut grants = self.delegations.values().flat_map(|it| &it.0);
        if namespace_of(&title) != namespace && !grants.any(|it| it.0 == title && (it.1 == "*" || it.1 == namespace)) {
            return Err(invalid!("TLS Secret {title} is not delegated to namespace {namespace}"));
        }
        match self.secrets.get(&title).map(|it| (&it.pair, &it.stem)) {
            _ if self.certificates.contains_key(&title) => Ok(title),
            None if self.closed_namespaces.contains(namespace_of(&title)) => {
                Err(invalid!("TLS Secret {title} cannot be read: {}", not_opted_in(namespace_of(&title))))
            }
            None => Err(invalid!("TLS Secret {title} is missing")),
            Some((Err(why), _)) => Err(invalid!("TLS Secret {title} is malformed: {why}")),
            Some((_, Err(why))) => {
                Err(invalid!("TLS Secret {title} is not served, as no checksum can cover it: {why}"))
            }
            Some(_) => Err(invalid!("TLS Secret {title} is withheld until its set matches a SecretCheckSum")),
        }
    }

    pub fn tls(&self, namespace: &str, tls: &route::Tls) -> Result<Tls, Invalid> {
        let only_newest = tls.minimum_protocol_version == "1.3" || tls.minimum_protocol_version == 1.3;
        match (tls.secret_name.as_str(), tls.passthrough) {
            ("", true) => Ok(Tls::Passthrough),
            ("", false) => Err("virtualhost.tls has neither secretName nor passthrough".into()),
            (named, _) => Ok(Tls::Terminated { secret: self.certificate(namespace, named)?, only_newest }),
        }
    }
}

impl<'a> Checker<'a, '_> {
    pub fn check(&mut self) -> Result<Checked, Invalid> {
        if self.spec.routes.is_empty() && self.spec.tcpproxy.is_none() {
            return Err("it has no routes".into());
        }
        let routes =
            self.spec.routes.iter().map(|it| self.route(it).map_err(|why| invalid!("route {:?}: {why}", it.prefix)));
        let routes = routes.collect::<Result<_, _>>()?;
        let tcp = self.spec.tcpproxy.as_ref().map(|it| self.step(&it.services, it.delegate.as_ref(), true));
        Ok(Checked { routes, tcp: tcp.transpose().map_err(|why| invalid!("tcpproxy: {why}"))? })
    }

    fn route(&mut self, route: &'a route::Route) -> Result<(String, Step<Route>), Invalid> {
        let prefix = normal("match", &route.prefix)?;
        let targets = match self.step(&route.services, route.delegate.as_ref(), false)? {
            Step::Delegate(title) => return Ok((prefix, Step::Delegate(title))),
            _ if route.enable_websockets && route.services.len() > 1 => {
                return Err("websockets cannot go to several services".into());
            }
            Step::Serve(targets) => targets,
        };
        let rewrite =
            (!route.prefix_rewrite.is_empty()).then(|| normal("prefixRewrite", &route.prefix_rewrite)).transpose()?;
        let served = Route {
            targets,
            permits_insecure: route.permit_insecure,
            takes_websockets: route.enable_websockets,
            rewrite: rewrite.map(Into::into),
            timeout: duration(&route.timeout_policy.request, Some(TIMEOUT)),
            retries: route.retry_policy.as_ref().map_or(0, |it| it.count.clamp(1, MAX_RETRIES)),
            try_timeout: route.retry_policy.as_ref().and_then(|it| duration(&it.per_try_timeout, None)),
            ..Route::default()
        };
        Ok((prefix, Step::Serve(served)))
    }

    fn step(
        &mut self,
        services: &'a [route::Service],
        delegate: Option<&Delegate>,
        is_tcp: bool,
    ) -> Result<Step<Box<[Target]>>, Invalid> {
        match (services, delegate.filter(|it| !it.name.is_empty())) {
            ([], None) => Err("it has neither services nor a delegate".into()),
            ([], Some(it)) => Ok(Step::Delegate(format!(
                "{}/{}",
                if it.namespace.is_empty() { self.namespace } else { &it.namespace },
                it.name
            ))),
            (_, Some(_)) => Err("it has both services and a delegate".into()),
            _ => {
                let all = services.iter().map(|it| self.target(it, is_tcp)).collect::<Result<Vec<_>, _>>()?;
                let is_even = all.iter().all(|it| it.weight == 0);
                Ok(Step::Serve(
                    all.into_iter()
                        .map(|it| Target { weight: it.weight.max(is_even.into()), ..it })
                        .filter(|it| it.weight > 0)
                        .collect(),
                ))
            }
        }
    }

    fn target(&mut self, service: &'a route::Service, is_tcp: bool) -> Result<Target, Invalid> {
        let name = service.name.as_str();
        let port = service.port;
        let about = |why: &str| format!("service {name:?}: {why}");
        if !(1..=65535).contains(&port) {
            return Err(about("port must be from 1 to 65535").into());
        }
        let weight = service.weight.try_into().map_err(|_| about(&format!("weight must be from 0 to {}", u32::MAX)))?;
        let strategy = service.strategy.or(self.spec.strategy).unwrap_or_default();
        if *self.strategies.entry((name, port)).or_insert(strategy) != strategy {
            return Err(about(&format!("port {port} has conflicting strategies")).into());
        }
        let health = service.health_check.as_ref().or(self.spec.health_check.as_ref().filter(|_| !is_tcp));
        let health = health.map(|it| self::health(it)).transpose().map_err(|why| about(&why.to_string()))?;
        let validation = service.validation.as_ref().map(|it| {
            if it.ca_secret.is_empty() || ServerName::try_from(it.subject_name.as_str()).is_err() {
                return Err(about("validation needs a caSecret, and a subjectName that is a name or an address"));
            }
            if self.objects.closed_namespaces.contains(self.namespace) {
                return Err(about(&format!("validation: {}", not_opted_in(self.namespace))));
            }
            let title = format!("{}/{}", self.namespace, it.ca_secret);
            let pem = self
                .objects
                .secrets
                .get(&title)
                .map(|it| it.authorities.clone())
                .filter(|it| authorities(it.as_bytes()).is_ok());
            Ok((
                pem.ok_or_else(|| {
                    about(&format!("validation: Secret {title} is missing, or has no certificate in ca.crt"))
                })?,
                it.subject_name.clone(),
            ))
        });
        let validation = validation.transpose()?;
        let link = |port: &crate::objects::Port| {
            let own = if is_tcp { Protocol::default() } else { port.protocol };
            Link { protocol: Protocol { is_tls: own.is_tls || validation.is_some(), ..own }, validation, health }
        };
        Ok(Target {
            weight,
            backend: self.backends.add(&format!("{}/{name}", self.namespace), &port.to_string(), strategy, link)?,
        })
    }
}

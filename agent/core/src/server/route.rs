//! From a path to what it asks for. Routing and authorization read the same decoded parts, so no spelling of a
//! path can be authorized as one thing and served as another.

use holdfast_formats::{Invalid, invalid};

use super::Query;

/// A decoded path, without its first and last slash.
#[derive(Debug)]
pub struct Path(String);

/// The ports differ in what they offer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Port {
    Health,
    ReadOnly,
    Secure { debugging: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PodName<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route<'a> {
    Health,
    Pods,
    RunningPods,
    Config,
    Flags,
    Status,
    Stats,
    Logs(PodName<'a>, &'a str),
    Checkpoint(PodName<'a>, &'a str),
    Stream(PodName<'a>, Stream<'a>),
}

/// The first two name a container.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream<'a> {
    Exec(&'a str),
    Attach(&'a str),
    PortForward,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Miss {
    NotFound,
    WrongMethod,
    Disabled,
}

impl Path {
    pub fn parse(raw: &str) -> Self {
        let decoded = percent_encoding::percent_decode_str(raw).decode_utf8_lossy();
        let rest = decoded.strip_prefix('/').unwrap_or(&decoded);
        Self(rest.strip_suffix('/').unwrap_or(rest).into())
    }

    pub fn absolute(&self) -> String {
        format!("/{}", self.0)
    }

    /// The subresources of the Node, any one of which grants the request.
    pub fn subresources(&self, fine_grained: bool) -> &'static [&'static str] {
        match self.0.split('/').next().unwrap_or_default() {
            "pods" | "runningpods" if fine_grained => &["pods", "proxy"],
            "healthz" if fine_grained => &["healthz", "proxy"],
            "configz" if fine_grained => &["configz", "proxy"],
            "stats" => &["stats"],
            "metrics" => &["metrics"],
            "logs" => &["log"],
            "checkpoint" => &["checkpoint"],
            "statusz" => &["statusz"],
            "flagz" => &["configz"],
            _ => &["proxy"],
        }
    }

    pub fn route(&self, method: &str, port: Port) -> Result<Route<'_>, Miss> {
        let pod = |namespace, name, uid| PodName { namespace, name, uid };
        let stream = |kind, container| if kind == "exec" { Stream::Exec(container) } else { Stream::Attach(container) };
        let route = match self.0.split('/').collect::<Vec<_>>()[..] {
            ["healthz"] | ["healthz", "ping" | "log" | "syncloop"] => Route::Health,
            ["pods"] => Route::Pods,
            ["runningpods"] => Route::RunningPods,
            ["configz"] => Route::Config,
            ["flagz"] => Route::Flags,
            ["statusz"] => Route::Status,
            ["stats" | "metrics", ..] => Route::Stats,
            ["containerLogs", space, name, container] => Route::Logs(pod(space, name, None), container),
            [kind @ ("exec" | "attach"), space, name, container] => {
                Route::Stream(pod(space, name, None), stream(kind, container))
            }
            [kind @ ("exec" | "attach"), space, name, uid, container] => {
                Route::Stream(pod(space, name, Some(uid)), stream(kind, container))
            }
            ["checkpoint", space, name, container] => Route::Checkpoint(pod(space, name, None), container),
            ["portForward", space, name] => Route::Stream(pod(space, name, None), Stream::PortForward),
            ["portForward", space, name, uid] => Route::Stream(pod(space, name, Some(uid)), Stream::PortForward),
            _ => return Err(Miss::NotFound),
        };
        match (route, port) {
            (Route::Health, _) | (_, Port::Secure { debugging: true }) => {}
            (Route::Pods | Route::Stats, Port::ReadOnly | Port::Secure { .. }) => {}
            (Route::Config | Route::Flags | Route::Status, _) | (_, Port::Health) => return Err(Miss::NotFound),
            _ => return Err(Miss::Disabled),
        }
        match (method, route) {
            ("POST", Route::Checkpoint(..)) => Ok(route),
            (_, Route::Checkpoint(..)) => Err(Miss::WrongMethod),
            ("GET", _) | ("HEAD", Route::Health) | ("POST", Route::Stream(..) | Route::Stats) => Ok(route),
            _ => Err(Miss::WrongMethod),
        }
    }
}

/// The streams that an exec or attach asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Channels {
    pub stdin: bool,
    pub stdout: bool,
    pub stderr: bool,
    pub tty: bool,
}

impl Channels {
    pub fn parse(query: &Query) -> Result<Self, Invalid> {
        let [stdin, stdout, stderr, tty] = ["input", "output", "error", "tty"].map(|it| query.first(it) == Some("1"));
        // A terminal has one output, and the runtime refuses a request for two.
        let stderr = stderr && !tty;
        if !(stdin || stdout || stderr) {
            return Err("you must specify at least 1 of stdin, stdout, stderr".into());
        }
        Ok(Self { stdin, stdout, stderr, tty })
    }
}

/// The ports of a port-forward over WebSocket. Over SPDY each stream names its own.
pub fn ports(query: &Query) -> Result<Vec<i32>, Invalid> {
    let read = |text: &str| match text.parse::<u16>() {
        Ok(port) if port > 0 => Ok(i32::from(port)),
        _ => Err(invalid!("port: {text:?} is not from 1 to 65535")),
    };
    let ports = query.all("port").flat_map(|list| list.split(',')).map(read).collect::<Result<Vec<_>, _>>()?;
    if ports.is_empty() { Err("port: is required".into()) } else { Ok(ports) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPEN: Port = Port::Secure { debugging: true };

    #[test]
    fn no_spelling_reaches_into_a_pod_without_the_right_to_proxy() {
        let starts = ["", "/", "/stats/..", "/metrics/%2e%2e", "/pods/..", "/healthz%2F..", "/logs", "/stats", "/."];
        let ends = ["/exec/a/b/c", "/%65xec/a/b/c/", "/attach%2Fa/b/c", "/portForward/a/b", "/containerLogs/a/b/c"];
        let mut reached = 0;
        for raw in starts.iter().flat_map(|start| ends.map(|end| format!("{start}{end}"))) {
            let path = Path::parse(&raw);
            if let Ok(Route::Logs(..) | Route::Stream(..)) = path.route("GET", OPEN) {
                assert_eq!(path.subresources(true), ["proxy"], "{raw}");
                reached += 1;
            }
        }
        assert_eq!(reached, ends.len());
    }

    #[test]
    fn the_narrow_rights_count_only_with_their_gate() {
        for (raw, narrow) in [("/pods/", "pods"), ("/runningpods", "pods"), ("/healthz/log", "healthz")] {
            assert_eq!(Path::parse(raw).subresources(true), [narrow, "proxy"]);
            assert_eq!(Path::parse(raw).subresources(false), ["proxy"]);
        }
        assert_eq!(Path::parse("/metricsx").subresources(true), ["proxy"]);
    }

    #[test]
    fn each_port_offers_only_its_own_routes() {
        let paths =
            ["/healthz", "/pods", "/metrics", "/configz", "/runningpods/", "/exec/a/b/c", "/containerLogs/a/b/c"];
        let closed = Port::Secure { debugging: false };
        for (port, offered) in [(Port::Health, 1), (Port::ReadOnly, 3), (closed, 3), (OPEN, 7)] {
            let served: Vec<_> = paths.into_iter().filter(|it| Path::parse(it).route("GET", port).is_ok()).collect();
            assert_eq!(served, paths[..offered], "{port:?}");
        }
        assert_eq!(Path::parse("/pods").route("DELETE", OPEN), Err(Miss::WrongMethod));
    }

    #[test]
    fn a_stream_needs_a_channel_or_a_port() {
        let channels = |text| Channels::parse(&Query::parse(text));
        assert!(channels("error=1&tty=1").is_err());
        assert!(channels("output=1&error=1&tty=1").is_ok_and(|it| it.tty && !it.stderr));
        assert_eq!(ports(&Query::parse("port=80,81&port=9")), Ok(vec![80, 81, 9]));
        for bad in ["", "port=", "port=0", "port=65536"] {
            assert!(ports(&Query::parse(bad)).is_err(), "{bad}");
        }
    }
}

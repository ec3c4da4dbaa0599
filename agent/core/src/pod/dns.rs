//! A pod's host name, resolver settings and hosts file.

use std::net::IpAddr;

use holdfast_formats::{Invalid, invalid};

use crate::model::{DnsPolicy, Pod};

/// What the C library's resolver reads at most.
const MAX_SERVERS: usize = 3;
const MAX_SEARCHES: usize = 32;
const MAX_SEARCH_BYTES: usize = 2048;
const MAX_KERNEL_HOSTNAME: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resolver {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

impl Resolver {
    /// Reads a `resolv.conf`.
    pub fn parse(text: &str) -> Self {
        let mut resolver = Self::default();
        for line in text.trim_start_matches('\u{feff}').lines() {
            let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
            match words.next() {
                Some("nameserver") => resolver.servers.extend(words.next().map(str::to_owned)),
                Some("search") => {
                    let domains = words.map(|word| word.trim_end_matches('.')).filter(|word| !word.is_empty());
                    resolver.searches = domains.map(str::to_owned).collect();
                }
                Some("options") => words.for_each(|option| resolver.set(option.to_owned())),
                _ => {}
            }
        }
        resolver
    }

    fn set(&mut self, option: String) {
        self.options.retain(|old| old.split(':').next() != option.split(':').next());
        self.options.push(option);
    }
}

/// The pod's resolver settings. `host` is `None` where the node is told to pass none of its own on.
pub fn resolver(pod: &Pod, host: Option<Resolver>, cluster_dns: &[IpAddr], domain: &str) -> Resolver {
    let in_cluster = match pod.spec.dns_policy {
        DnsPolicy::ClusterFirst => !pod.spec.host_network,
        policy => policy == DnsPolicy::ClusterFirstWithHostNet,
    };
    let mut resolver = if pod.spec.dns_policy == DnsPolicy::None {
        Resolver::default()
    } else if in_cluster && !cluster_dns.is_empty() {
        let own = [format!("{}.svc.{domain}", pod.written_namespace()), format!("svc.{domain}"), domain.to_owned()];
        let own = own.into_iter().filter(|_| !domain.is_empty());
        Resolver {
            servers: cluster_dns.iter().map(IpAddr::to_string).collect(),
            searches: own.chain(host.unwrap_or_default().searches).collect(),
            options: vec!["ndots:5".into()],
        }
    } else {
        // Empty settings would make the runtime copy the host's file.
        host.unwrap_or(Resolver { servers: vec!["127.0.0.1".into()], searches: vec![".".into()], options: Vec::new() })
    };
    if let Some(config) = &pod.spec.dns_config {
        resolver.servers.extend(config.nameservers.iter().cloned());
        resolver.searches.extend(config.searches.iter().cloned());
        for option in &config.options {
            let value = option.value.as_ref().filter(|value| !value.is_empty());
            resolver.set(value.map_or(option.name.clone(), |value| format!("{}:{value}", option.name)));
        }
    }
    keep_first(&mut resolver.servers, MAX_SERVERS);
    keep_first(&mut resolver.searches, MAX_SEARCHES);
    while resolver.searches.join(" ").len() > MAX_SEARCH_BYTES {
        resolver.searches.pop();
    }
    resolver
}

fn keep_first(list: &mut Vec<String>, most: usize) {
    let mut seen = std::collections::BTreeSet::new();
    list.retain(|item| seen.len() < most && seen.insert(item.clone()));
}

/// The short host name, and the full one where the pod has a subdomain.
fn host_names(pod: &Pod, domain: &str) -> (String, Option<String>) {
    let usual = if pod.spec.hostname.is_empty() { &pod.metadata.name } else { &pod.spec.hostname };
    let name = pod.spec.hostname_override.as_ref().unwrap_or(usual);
    let short = name.chars().take(63).collect::<String>().trim_end_matches(['-', '.']).to_owned();
    let subdomain = &pod.spec.subdomain;
    let namespace = pod.written_namespace();
    let full = (!subdomain.is_empty() && pod.spec.hostname_override.is_none())
        .then(|| format!("{short}.{subdomain}.{namespace}.svc.{domain}"));
    (short, full)
}

/// The name that the kernel gives the pod. Empty on the host's network, where it has the host's.
pub fn hostname(pod: &Pod, domain: &str) -> Result<String, Invalid> {
    match host_names(pod, domain) {
        _ if pod.spec.host_network => Ok(String::new()),
        (_, Some(full)) if pod.spec.set_hostname_as_fqdn && full.len() > MAX_KERNEL_HOSTNAME => {
            // Tools match on the start of the kubelet's message.
            let start = "failed to construct FQDN from pod hostname and cluster domain";
            Err(invalid!("{start}, FQDN {full} is too long: a host name holds {MAX_KERNEL_HOSTNAME} characters"))
        }
        (_, Some(full)) if pod.spec.set_hostname_as_fqdn => Ok(full),
        (short, _) => Ok(short),
    }
}

/// The pod's `/etc/hosts`. Tools recognise it by its first line, so the headers are the kubelet's.
pub fn hosts_file(pod: &Pod, ips: &[String], domain: &str, node_file: &str) -> String {
    let mut text = if pod.spec.host_network {
        format!("# Kubernetes-managed hosts file (host network).\n{node_file}")
    } else {
        let (short, full) = host_names(pod, domain);
        let names = full.map_or(short.clone(), |full| format!("{full}\t{short}"));
        let fixed = [
            ("127.0.0.1", "localhost"),
            ("::1", "localhost ip6-localhost ip6-loopback"),
            ("fe00::0", "ip6-localnet"),
            ("fe00::0", "ip6-mcastprefix"),
            ("fe00::1", "ip6-allnodes"),
            ("fe00::2", "ip6-allrouters"),
        ];
        let rows = fixed.into_iter().chain(ips.iter().map(|ip| (ip.as_str(), names.as_str())));
        rows.fold("# Kubernetes-managed hosts file.\n".to_owned(), |text, (ip, names)| text + ip + "\t" + names + "\n")
    };
    if !pod.spec.host_aliases.is_empty() {
        text.push_str("\n# Entries added by HostAliases.\n");
    }
    pod.spec.host_aliases.iter().fold(text, |text, alias| text + &alias.ip + "\t" + &alias.hostnames.join("\t") + "\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::fixture::pod;

    #[test]
    fn each_policy_picks_its_servers_and_the_pods_own_settings_are_added() {
        let host =
            Resolver::parse("\u{feff}nameserver 1.1.1.1 # ours\r\nsearch old\nsearch lan. .\noptions ndots:1 edns0");
        let own = json!({"nameservers": ["9.9.9.9"], "options": [{"name": "ndots", "value": "2"}]});
        let cases = [
            (json!({}), "10.96.0.10|shop.svc.c svc.c c lan|ndots:5"),
            (json!({"hostNetwork": true}), "1.1.1.1|lan|ndots:1 edns0"),
            (
                json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"}),
                "10.96.0.10|shop.svc.c svc.c c lan|ndots:5",
            ),
            (json!({"dnsPolicy": "Default", "dnsConfig": own}), "1.1.1.1 9.9.9.9|lan|edns0 ndots:2"),
            (json!({"dnsPolicy": "None", "dnsConfig": own}), "9.9.9.9||ndots:2"),
        ];
        for (spec, expected) in cases {
            let it = resolver(&pod(spec), Some(host.clone()), &["10.96.0.10".parse().unwrap()], "c");
            assert_eq!([it.servers, it.searches, it.options].map(|list| list.join(" ")).join("|"), expected);
        }
    }

    #[test]
    fn the_hosts_file_has_each_address_and_alias() {
        let pod = pod(json!({"subdomain": "tills", "hostAliases": [{"ip": "10.1.2.3", "hostnames": ["a", "b"]}]}));
        let text = hosts_file(&pod, &["10.0.0.9".into()], "c", "");
        let end = "10.0.0.9\ttill.tills.shop.svc.c\ttill\n\n# Entries added by HostAliases.\n10.1.2.3\ta\tb\n";
        assert!(text.ends_with(end), "{text}");
    }
}

//! Calls from within a pod.

use super::*;
use holdfast_tests::parts::kubernetes;

/// The machine's own programs, run in a pod's network and cgroup.
pub struct Inside<'a> {
    pub node: &'a Node,
    pub pid: String,
}

impl<'a> Inside<'a> {
    pub fn of(node: &'a Node, pod: &Value) -> Self {
        let pid =
            node.sh(&format!("ctr -n k8s.io task list | awk '$1 == \"{}\" {{print $2}}'", node.await_running(pod)));
        Self { node, pid }
    }

    /// The script finds the pod's `$bundle` and `$token`.
    pub fn script(&self, script: &str) -> String {
        format!(
            "root=/sys/fs/cgroup; [ ! -d $root/unified ] || root=$root/unified
             echo $$ >$root$(sed -n 's/^0:://p' /proc/{0}/cgroup)/cgroup.procs
             own=/proc/{0}/root/var/run/secrets/kubernetes.io/serviceaccount
             export bundle=$own/ca.crt token=$(cat $own/token)
             exec nsenter -t {0} --net sh -ec {1}",
            self.pid,
            quote(script)
        )
    }

    pub fn run(&self, script: &str) -> Output {
        self.node.run(&self.script(script))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).checked(script)
    }

    /// Whether the server at this URL has a certificate from that authority.
    pub fn meets(&self, url: &str, authority: &str) -> bool {
        self.run(&format!("curl -s --max-time 40 --cacert {authority} --capath /none {url}/version")).code == Some(0)
    }

    pub fn is_steered(&self, url: &str) -> bool {
        self.meets(url, OWN_AUTHORITY)
    }

    pub fn is_direct(&self, url: &str) -> bool {
        self.meets(url, &quote(cluster::authority()))
    }

    /// The status and the body of a request to the Service, with only these arguments of curl.
    #[track_caller]
    pub fn curl(&self, arguments: &str, path: &str) -> (u16, String) {
        let url = quote(format!("{SERVICE}{path}"));
        let output =
            self.sh(&format!("curl -sS --compressed --cacert $bundle -w '\\n%{{http_code}}' {arguments} {url}"));
        let (body, status) = output.rsplit_once('\n').unwrap_or(("", &output));
        (status.parse().unwrap(), body.into())
    }

    #[track_caller]
    pub fn call(&self, arguments: &str, path: &str) -> (u16, Value) {
        let (status, body) = self.curl(&format!("-H \"Authorization: Bearer $token\" {arguments}"), path);
        (status, serde_json::from_str(&body).unwrap_or(body.into()))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> (u16, Value) {
        self.call("", path)
    }

    /// Waits until the API server's authorizer has heard of the caller's role.
    #[track_caller]
    pub fn fetch(&self, path: &str) -> Value {
        find(path, || Some(self.get(path)).filter(|(status, _)| *status == 200)).1
    }

    pub fn kubectl(&self, arguments: &str) -> Output {
        let program = quote(kubernetes("kubectl"));
        let home = "HOME=$(mktemp -d -p /run)";
        self.run(&format!("{home} {program} -s {SERVICE} --certificate-authority $bundle --token $token {arguments}"))
    }

    /// Pulls the uplink, and waits until the node-local API knows.
    pub fn go_offline(&self) {
        self.node.set_uplink(false);
        let ask =
            format!("curl -so /dev/null -w '%{{http_code}}' --cacert $bundle --oauth2-bearer $token {SERVICE}/healthz");
        until("an answer from the cache", || self.run(&ask).stdout == "503");
    }
}

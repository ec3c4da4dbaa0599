//! The README's commands, on two bare hosts.

use std::fs;
use std::sync::Arc;

use holdfast_tests::kubeadm::invite_anew;
use holdfast_tests::node::{CONFIG_FILE, Process};
use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;
use nix::sys::signal::Signal;

suite!(; holdfast_only: the_readmes_commands_give_a_shop_that_works_after_an_offline_power_cut);

const IMAGE: &str = "library/busybox:1.37";

/// What follows these words in the one line of the README that starts with them.
fn from_readme(start: &str) -> String {
    let readme = fs::read_to_string(checkout("README.md")).unwrap();
    let [rest] = Vec::from_iter(readme.lines().filter_map(|it| it.strip_prefix(start)))[..] else { panic!("{start}") };
    rest.into()
}

fn kubectl(t: &Scope, arguments: &str) -> String {
    sh(&format!("cd {}; {} {arguments}", quote(checkout("")), t.cluster().kubectl()))
}

pub fn apply_base(t: &Scope) {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| drop(kubectl(t, &format!("apply -k{}", from_readme("kubectl apply -k")))));
}

/// A host with no systemd, and what `join` has told its operator to start there.
struct Till {
    agent: Option<Process>,
    node: Arc<Node>,
    command: String,
}

impl Till {
    fn join(t: &Scope) -> Self {
        let node = t.prepare(t.spec());
        node.remove_network();
        node.name_registry("docker.io", &holdfast_tests::image::registry_url());
        node.sh(&format!("rm {CONFIG_FILE}; sync"));
        let printed = invite_anew(t, &node);
        let [_, endpoint, _, token, _, hash] = Vec::from_iter(printed.split_whitespace())[..] else {
            panic!("{printed}")
        };
        let arguments = from_readme("sudo holdfast join").replace("ENDPOINT", endpoint).replace("sha256:HASH", hash);
        let said = node.cli(&format!("join {}", arguments.replace("TOKEN", token))).checked("join");
        let flags = said.lines().find_map(|it| it.strip_prefix("  holdfast ")).expect(&said);
        let mut till = Self { agent: None, command: format!("exec {} {flags}", quote(node.cli_program())), node };
        till.start();
        t.await_node(&till.node, "Ready", is_ready);
        till
    }

    fn start(&mut self) {
        self.agent = Some(self.node.spawn("agent", &["sh", "-c", &self.command]));
    }

    fn page(&self) -> String {
        self.node.run(&format!("curl --silent --max-time 5 http://{}:30080", self.node.ip)).stdout
    }

    fn outage(&self) -> String {
        text(&item(&self.node.cli_json("status")["checks"], "name", "outage")["summary"]).into()
    }
}

fn the_readmes_commands_give_a_shop_that_works_after_an_offline_power_cut(t: &Scope) {
    Image::new(&format!("{}/{IMAGE}", holdfast_tests::image::REGISTRY), json!({})).push();
    apply_base(t);
    let mut tills = [(); 2].map(|()| Till::join(t));
    let stranger = t.start(&tills[0].node, idle_pod("stranger"));
    assert!(tills[0].outage().contains("would not come through one (eviction)"), "{}", tills[0].outage());
    let names = Vec::from_iter(tills.iter().map(|it| it.node.name.as_str())).join(" ");
    kubectl(t, &format!("label node{}", from_readme("kubectl label node").replace("till-1 till-2", &names)));
    kubectl(t, &format!("apply -f{}", from_readme("kubectl apply -f")));

    let page = find("the shop to open", || Some(tills[0].page()).filter(|it| it.starts_with("Open since")));
    kubectl(t, "--namespace shop rollout status daemonset/till --timeout 80s");
    let assert_open = |tills: &[Till; 2]| {
        for till in tills {
            until("ten pages in a row", || (0..10).all(|_| till.page() == page));
        }
        let fetch = |name| tills[0].node.try_exec(&stranger, &format!("timeout 3 wget -qO- http://{name}.shop")).stdout;
        until("the stranger to reach a till", || fetch("till") == page);
        assert_eq!(fetch("office"), "");
    };
    assert_open(&tills);
    for till in &tills {
        until("all to be well", || {
            items(&till.node.cli_json("status")["checks"]).iter().all(|it| it["health"] == "ok")
        });
        assert_eq!(till.outage(), "this node would come through one");
    }

    for Till { node, agent, .. } in &mut tills {
        node.cut_power_and(|| drop(agent.take()));
    }
    for till in &mut tills {
        till.node.power_on();
        // The boxes still reach each other.
        till.node.sh(&format!("ip route add unreachable {CLOUD_IP}"));
        till.node.start_runtime();
        till.start();
    }
    assert_open(&tills);

    for till in &mut tills {
        assert_eq!(till.agent.take().unwrap().stop(Signal::SIGTERM), Some(0));
        let said = till.node.cli("reset --force --delete-volumes").checked("reset");
        assert!(!said.contains("Warning"), "{said}");
        assert_eq!(
            till.node
                .sh("find /var/lib/holdfast-csi -type f; nft list tables | grep -v holdfast_cni | grep holdfast || :"),
            ""
        );
        assert_eq!(till.node.run("pgrep holdfast").stdout, "");
    }
}

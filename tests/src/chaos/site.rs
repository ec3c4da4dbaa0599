//! One node under chaos: its parts, and the changes and faults that it is given.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_proto::cri;
use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use super::driver::{self, Driver};
use super::script::{Change, Fault, Kit, PARTS, Part};
use super::shop::{Role, SENSOR, Shop, WORD, Wanted};
use super::{disk, judge, sight, traffic};
use crate::api::{items, text};
use crate::node::{MANIFESTS, Node, NodeSpec, Process};
use crate::objects::{config_map, main_status, secret};
use crate::parts::{Shim, tool};
use crate::scope::Scope;
use crate::shell::until;

pub struct Site<'a> {
    t: &'a Scope,
    // These two hold the node's disk, so they go before it.
    driver: Option<Driver>,
    device_plugin: Option<Process>,
    pub node: Arc<Node>,
    pub shop: Shop,
    kit: Kit,
    pub online: bool,
    down: Vec<Part>,
    /// Numbers pods and lines.
    count: u32,
}

impl<'a> Site<'a> {
    /// Boots a node, and asks for a pod of each role.
    pub fn open(t: &'a Scope, spec: NodeSpec, kit: Kit) -> Self {
        let node = t.prepare(spec);
        let shop = Shop::default();
        let down = PARTS.into();
        if kit == Kit::Bundled {
            node.remove_network();
            node.configure(|spec| spec.own = traffic::settings(t));
            node.sh("sync -f /var");
            traffic::declare(t, &node);
        }
        let mut site = Self { t, driver: None, device_plugin: None, node, shop, kit, online: true, down, count: 0 };
        site.down.retain(|it| *it != Part::Runtime);
        PARTS.into_iter().for_each(|part| site.bring_back(part, Duration::ZERO));
        site.driver.as_ref().unwrap().provide_claim(t, &site.node);
        t.create(config_map("settings", json!({"edition": "0"})));
        t.create(secret("login", json!({"word": WORD})));
        let object = t.await_node(&site.node, "sensors", |node| node["status"]["allocatable"][SENSOR] == "2");
        t.patch(&object, json!({"spec": {"podCIDR": site.node.pod_subnet()}}));
        Role::ALL.into_iter().for_each(|role| site.change(Change::Replace(role)));
        site
    }

    /// A path of the node's that holds the claim's lines now.
    pub fn ledger(&self) -> String {
        driver::ledger(self.t, &self.node, self.kit)
    }

    fn path(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}/{rest}", self.t.namespace())
    }

    pub fn change(&mut self, change: Change) {
        self.count += 1;
        match change {
            Change::Replace(role) => {
                self.delete(role);
                self.create(role);
            }
            Change::Delete(role) => self.delete(role),
            Change::Write(role) => self.write(role),
            Change::Crash(role) => {
                let id = self.container(role);
                id.inspect(|id| drop(self.node.run(&self.node.kill_command(id))));
            }
            Change::EditConfigMap => {
                self.shop.edition += 1;
                let patch = json!({"data": {"edition": self.shop.edition.to_string()}});
                self.t.api().patch(&self.path("configmaps/settings"), &patch);
            }
            Change::Uplink(online) => {
                self.online = online;
                self.node.set_uplink(online);
            }
        }
    }

    fn create(&mut self, role: Role) {
        let name = format!("{role:?}-{}", self.count).to_lowercase();
        let pod = match role {
            Role::Sign => {
                let pod = self.node.add_manifest(&role.manifest(&name));
                self.node.sh(&format!("sync {MANIFESTS}/{name}.yaml {MANIFESTS}"));
                pod
            }
            _ => self.t.assign(&self.node, role.manifest(&name)),
        };
        self.shop
            .wanted
            .insert(role, Wanted { name, title: text(&pod["metadata"]["name"]).into(), ..Wanted::default() });
    }

    fn delete(&mut self, role: Role) {
        let Some(Wanted { name, title, .. }) = self.shop.wanted.remove(&role) else { return };
        match role {
            Role::Sign => drop(self.node.sh(&format!("rm {MANIFESTS}/{name}.yaml; sync {MANIFESTS}"))),
            _ => self.t.api().delete(&self.path(&format!("pods/{name}"))),
        }
        self.shop.leaving.push(title);
    }

    fn container(&self, role: Role) -> Option<String> {
        sight::residents(&self.node).get(&self.shop.wanted.get(&role)?.title)?.main().map(String::from)
    }

    /// A line counts once its sync has returned.
    fn write(&mut self, role: Role) {
        let Some(container_id) = self.container(role).filter(|_| role != Role::Job) else { return };
        let cmd = ["sh", "-ec", &format!("echo {} >>/data/record; sync /data/record /data", self.count)];
        let request = cri::ExecSyncRequest { container_id, cmd: cmd.map(String::from).into(), timeout: 60 };
        if self.node.cri(async |runtime| runtime.exec_sync(request).await).is_ok_and(|done| done.exit_code == 0) {
            let own = &mut self.shop.wanted.get_mut(&role).unwrap().lines;
            (if role.has_claim() { &mut self.shop.ledger } else { own }).push(self.count.to_string());
        }
    }

    /// Returns once the fault has really happened, with the violations that were seen while it lasted.
    pub fn strike(&mut self, fault: Fault) -> Vec<String> {
        self.note_addresses(&sight::residents(&self.node));
        match fault {
            Fault::PowerCut => {
                self.node.assert_no_crash();
                self.node.cut_power_and(|| drop((self.driver.take(), self.device_plugin.take())));
                self.node.power_on();
                self.down = PARTS.into();
            }
            Fault::Kill(part) => {
                match part {
                    Part::Agent => self.node.kill_agent(),
                    Part::Runtime => self.node.kill_runtime(),
                    Part::CsiDriver => self.driver = None,
                    Part::DevicePlugin => self.device_plugin = None,
                }
                self.down.push(part);
            }
            Fault::KillCniPlugin => until("a CNI plugin to kill", || self.kill_cni_plugin()),
            Fault::KillShim if self.node.shim() == Shim::Stock => return self.strike(Fault::Kill(Part::Runtime)),
            Fault::KillShim => {
                let which = if self.count.is_multiple_of(3) { "--newest" } else { "--oldest" };
                let kill = format!("kill -KILL $(pgrep {which} --full '^[^ ]*shim-holdfast-v2 .* serve$')");
                until("a shim to kill", || self.node.run(&kill).code == Some(0));
            }
            Fault::StalledDisk => {
                let node = self.node.clone();
                let _stalled = node.stall_disk();
                [Change::EditConfigMap, Change::Replace(Role::Till)].into_iter().for_each(|it| self.change(it));
                return disk::sit_out_stall(self.t, &node, self.online);
            }
            Fault::ReadErrors { choice, after_power_cut } => {
                self.strike(if after_power_cut { Fault::PowerCut } else { Fault::Kill(Part::Agent) });
                disk::begin_read_errors(&self.node, choice);
            }
        }
        Vec::new()
    }

    /// One that is not at work already gets some from a static pod, which needs no uplink.
    fn kill_cni_plugin(&mut self) -> bool {
        // A bundled plugin runs within `holdfast-cni`, so the moment chooses among those.
        let (victim, mut delay) = match self.kit {
            Kit::Foreign => (["holdfast-cni", "bridge", "host-local", "portmap"][self.count as usize % 4], 0),
            Kit::Bundled => ("holdfast-cni", u64::from(self.count) * 7 % 40),
        };
        self.change(Change::Replace(Role::Sign));
        let began = Instant::now();
        while began.elapsed() < Duration::from_secs(5) {
            let found = self.node.started_by_runtime(victim);
            if found.is_some() && delay > 0 {
                sleep(Duration::from_millis(std::mem::take(&mut delay)));
                continue;
            }
            if found.is_some_and(|pid| kill(pid, Signal::SIGKILL).is_ok()) {
                return true;
            }
            sleep(Duration::from_millis(2));
        }
        false
    }

    /// Starts a part after a pause, if it is down.
    pub fn bring_back(&mut self, part: Part, pause: Duration) {
        if self.down.extract_if(.., |it| *it == part).count() == 0 {
            return;
        }
        sleep(pause);
        match part {
            Part::Agent => self.node.start_agent(),
            Part::Runtime => self.node.start_runtime(),
            Part::CsiDriver => self.driver = Some(Driver::start(self.t, &self.node, self.kit)),
            Part::DevicePlugin => {
                let group = |path| json!({"paths": [{"path": path, "mountPath": "/dev/sensor"}]});
                let device = json!({"name": "sensor", "groups": [group("/dev/zero"), group("/dev/full")]});
                let program = tool("bin/generic-device-plugin");
                let device = format!("--device={device}");
                let command =
                    [&*program.to_string_lossy(), "--domain=devices.example", "--listen=127.0.0.1:0", &device];
                self.node.sh("mkdir -p /var/lib/kubelet/device-plugins");
                self.device_plugin = Some(self.node.spawn("device-plugin", &command));
            }
        }
    }

    fn note_addresses(&mut self, residents: &BTreeMap<String, sight::Resident>) {
        for (_, pod) in self.shop.wanted.iter_mut().filter(|(role, pod)| **role != Role::Job && pod.address.is_none()) {
            pod.address =
                residents.get(&pod.title).filter(|it| it.main().is_some()).and_then(|it| it.addresses.first().cloned());
        }
    }

    /// What is wrong at this moment. The costly looks are taken only once the cheap ones find nothing.
    pub fn violations(&mut self) -> Vec<String> {
        self.node.assert_no_crash();
        let residents = sight::residents(&self.node);
        self.note_addresses(&residents);
        let mut found = judge::runtime(&self.shop, &residents, self.online);
        found.extend(sight::doubled(&self.node).iter().map(|it| format!("duplicate: {it} ran twice at once")));
        if let Some(Wanted { name, runs: Some(runs), .. }) = self.shop.wanted.get(&Role::Job) {
            found
                .extend((sight::runs_of(&self.node, name) != *runs).then(|| format!("finished pod ran again: {name}")));
        }
        found.extend(traffic::breach(&self.node).filter(|_| self.kit == Kit::Bundled));
        let mut listed = BTreeMap::new();
        if self.online && found.is_empty() {
            let list = self.t.api().get(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", self.node.name));
            listed.extend(items(&list["items"]).iter().map(|it| (text(&it["metadata"]["name"]).into(), it.clone())));
            found = judge::cluster(&self.shop, &residents, &listed);
        }
        if found.is_empty() {
            let addresses = Vec::from_iter(self.shop.wanted.values().flat_map(|it| it.address.as_deref()));
            let pages = sight::pages(&self.node, &addresses);
            let ledger = self.node.read(&self.ledger());
            found = judge::content(&self.shop, &pages, &ledger, self.online);
        }
        if self.online && found.is_empty() {
            found = judge::leaks(&self.shop, &residents, &listed, &sight::holdings(&self.node, self.kit), self.kit);
        }
        if self.kit == Kit::Bundled {
            let due = traffic::pair(&self.shop).filter(|it| self.online || self.shop.met.as_ref() == Some(it));
            if let Some([till, _]) = due.filter(|_| found.is_empty()) {
                found.extend(traffic::call(self.t, &self.node, &residents[&till]));
            }
        }
        if self.online && found.is_empty() {
            self.note_all_is_well(&listed);
        }
        found
    }

    fn note_all_is_well(&mut self, listed: &BTreeMap<String, Value>) {
        self.shop.leaving.clear();
        self.shop.met = traffic::pair(&self.shop);
        for (role, pod) in &mut self.shop.wanted {
            pod.restarts = main_status(&listed[&pod.title])["restartCount"].as_u64().unwrap();
            pod.runs = (*role == Role::Job).then(|| sight::runs_of(&self.node, &pod.name));
        }
    }
}

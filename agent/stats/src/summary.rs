//! `/stats/summary`, in the shape of the kubelet's `stats/v1alpha1`.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use holdfast_core::model::whole_seconds;
use holdfast_core::pod::huge;
use holdfast_core::stats::network::Interface;
use holdfast_cri::Error;
use holdfast_host::task::blocking;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::Stats;
use super::cgroup::{self, Group, Usage};
use super::pod_usage::{self, ContainerUsage, PodUsage};
use super::storage::{self, Holdings, Space, VolumeSpace};
use super::{process, rates};

/// The cgroups of the whole node and of its system containers, with their names and starts, and the pods'.
struct Reading {
    system: Vec<(&'static str, Option<Timestamp>, Usage)>,
    pods: Vec<PodUsage>,
}

const NODE: &str = "node";

pub async fn answer(stats: &Arc<Stats>, query: &str) -> Result<Vec<u8>, Error> {
    let brief = query.split('&').any(|pair| pair == "only_cpu_and_memory=true");
    let mut reading = read(stats).await?;
    if !reading.note_rates(stats) {
        tokio::time::sleep(rates::SHORTEST).await;
        reading = read(stats).await?;
        reading.note_rates(stats);
    }
    let host = || (process::swap(), process::tasks(), pod_usage::network("self"));
    let (swap, tasks, interfaces) = blocking(host).await;
    let mut node = node(stats, &reading, swap);
    let mut own = None;
    let mut layers = Default::default();
    let mut claims = Vec::new();
    if !brief {
        let of_runtime = async {
            let [images, containers] = storage::runtime_filesystems(stats).await?;
            layers = storage::layers(stats, containers).await;
            Some(json!({"imageFs": space(&images), "containerFs": space(&containers)}))
        };
        let of_drivers = join_all(reading.pods.iter().map(|it| storage::driver_volumes(stats, &it.pod)));
        let runtime;
        (own, runtime, claims) = tokio::join!(storage::filesystem(stats, &stats.layout.root), of_runtime, of_drivers);
        node["network"] = network(&interfaces);
        node["fs"] = json!(own.as_ref().map(space));
        node["runtime"] = json!(runtime);
        node["rlimit"] = json!(tasks.map(|(most, count)| json!({"time": now(), "maxpid": most, "curproc": count})));
    }
    // One pod at a time becomes text, since a tree of values takes many times the room.
    let mut body = format!(r#"{{"node":{},"pods":["#, without_nulls(node));
    let mut claims = claims.into_iter();
    for it in &reading.pods {
        let claims = claims.next().unwrap_or_default();
        if it.usage.is_none() && it.containers.is_empty() {
            continue;
        }
        let mut entry = pod(stats, it);
        if !brief {
            add_detail(&mut entry, it, &storage::holdings(stats, &it.pod, &it.status, &layers).await, &claims, own);
        }
        body.extend([if body.ends_with('[') { "" } else { "," }, &without_nulls(entry).to_string()]);
    }
    Ok((body + "]}").into_bytes())
}

async fn read(stats: &Arc<Stats>) -> Result<Reading, Error> {
    // Whoever listens on the runtime's socket is the runtime.
    let socket = tokio::net::UnixStream::connect(&stats.settings.runtime_endpoint).await.ok();
    let runtime = socket.and_then(|it| it.peer_cred().ok()?.pid()).map(|pid| pid.to_string());
    let all_pods = pod_usage::all_pods_cgroup(stats);
    let others = stats.settings.effective["systemCgroups"].as_str().filter(|it| it.starts_with('/')).map(String::from);
    let system = blocking(move || {
        let of_process =
            |name, pid: &str| Some((name, process::start_time(pid), Group(&cgroup::of_process(pid)?).usage(true)?));
        let all = [
            Group("/").usage(true).map(|usage| (NODE, process::boot_time(), usage)),
            of_process("kubelet", "self"),
            runtime.and_then(|pid| of_process("runtime", &pid)),
            others.and_then(|path| Group(&path).usage(true)).map(|usage| ("misc", usage.created, usage)),
            Group(&all_pods).usage(true).map(|usage| ("pods", usage.created, usage)),
        ];
        all.into_iter().flatten().collect()
    });
    Ok(Reading { system: system.await, pods: pod_usage::pods(stats, true).await? })
}

impl Reading {
    fn note_rates(&self, stats: &Stats) -> bool {
        let system = self.system.iter().map(|(name, _, usage)| (*name, Some(usage)));
        let pods = self.pods.iter().map(|it| (it.pod.uid().as_str(), it.usage.as_ref()));
        let containers = self.pods.iter().flat_map(|it| &it.containers).map(|it| (it.id.as_str(), it.usage.as_ref()));
        let all = system.chain(pods).chain(containers).filter_map(|(name, usage)| Some((name, usage?.cpu?)));
        stats.rates.note(all, Instant::now())
    }
}

fn now() -> Timestamp {
    whole_seconds(Timestamp::now())
}

/// What a cgroup uses. `name` is the one that its rate was noted under.
fn usage(stats: &Stats, name: &str, started: Option<Timestamp>, usage: Option<&Usage>) -> Value {
    let mut all = json!({"startTime": started.map(whole_seconds)});
    let Some(usage) = usage else { return all };
    let time = whole_seconds(usage.time);
    let [cpu, memory, io] = usage.detail.as_ref().map_or([None; 3], |it| it.stalls);
    // The kubelet gives zeros where the kernel has no stall figures, and its clients count on the fields.
    let [cpu, memory] = [cpu, memory].map(Option::unwrap_or_default);
    if let Some(used) = usage.cpu {
        let rate = stats.rates.nano_cores(name);
        all["cpu"] = json!({"time": time, "usageNanoCores": rate, "usageCoreNanoSeconds": used, "psi": cpu});
    }
    if let Some(it) = usage.memory {
        all["memory"] = json!({
            "time": time,
            "availableBytes": it.limit.map(|limit| limit.saturating_sub(it.working_set)),
            "usageBytes": it.usage,
            "workingSetBytes": it.working_set,
            "rssBytes": it.rss,
            "pageFaults": it.faults,
            "majorPageFaults": it.major_faults,
            "psi": memory,
        });
        all["swap"] = json!(it.swap.map(|used| swap(used, it.swap_limit.map(|limit| limit.saturating_sub(used)))));
    }
    all["io"] = json!(io.map(|stalls| json!({"time": time, "psi": stalls})));
    all
}

fn swap(used: u64, available: Option<u64>) -> Value {
    json!({"time": now(), "swapUsageBytes": used, "swapAvailableBytes": available})
}

fn node(stats: &Stats, reading: &Reading, node_swap: Option<(u64, u64)>) -> Value {
    let mut node = json!({});
    let mut system = Vec::new();
    let total = stats.node.facts.borrow().capacity.get("memory").map(|it| it.value().unsigned_abs());
    // The machine's total includes them, and no working set does.
    let pools =
        stats.node.facts.borrow().capacity.clone().into_iter().filter(|(name, _)| huge::page_size(name).is_some());
    let huge_pages = pools.map(|(_, it)| it.value().unsigned_abs()).fold(0, u64::saturating_add);
    for (name, started, it) in &reading.system {
        let mut entry = usage(stats, name, *started, Some(it));
        // The machine is the limit of these two, where no cgroup sets a lower one.
        if let Some((memory, total)) = it.memory.zip(total).filter(|_| [NODE, "pods"].contains(name)) {
            let limit = memory.limit.map_or(total, |limit| limit.min(total));
            let taken = memory.working_set.saturating_add(if *name == NODE { huge_pages } else { 0 });
            entry["memory"]["availableBytes"] = json!(limit.saturating_sub(taken));
        }
        if *name == NODE {
            node = entry;
        } else {
            entry["name"] = json!(name);
            system.push(entry);
        }
    }
    (node["nodeName"], node["systemContainers"]) = (json!(stats.node.name), json!(system));
    node["swap"] = json!(node_swap.map(|(used, free)| swap(used, Some(free))));
    node
}

fn pod(stats: &Stats, it: &PodUsage) -> Value {
    let container = |it: &ContainerUsage| {
        let mut entry = usage(stats, &it.id, it.started, it.usage.as_ref());
        entry["name"] = json!(it.name);
        entry
    };
    let meta = &it.pod.metadata;
    // The status has the cluster's time and the runtime the host's, and no pod is younger than its containers.
    let started = it.containers.iter().filter_map(|it| it.started).chain(it.status.start_time).min();
    let mut entry = usage(stats, meta.uid.as_str(), started, it.usage.as_ref());
    entry["podRef"] = json!({"name": meta.name, "namespace": meta.namespace, "uid": meta.uid});
    entry["containers"] = it.containers.iter().map(container).collect();
    entry
}

fn add_detail(entry: &mut Value, it: &PodUsage, holdings: &Holdings, claims: &[VolumeSpace], node: Option<Space>) {
    for (index, container) in it.containers.iter().enumerate() {
        entry["containers"][index]["rootfs"] = json!(holdings.layers.get(&container.name).map(space));
        entry["containers"][index]["logs"] = json!(holdings.logs.get(&container.name).map(space));
    }
    let volume = |volume: &VolumeSpace| {
        let mut entry = space(&volume.space);
        entry["name"] = json!(volume.name);
        entry["pvcRef"] =
            json!(volume.claim.as_ref().map(|name| json!({"name": name, "namespace": it.pod.metadata.namespace})));
        entry
    };
    let volumes: Vec<Value> = holdings.volumes.iter().chain(claims).map(volume).collect();
    entry["volume"] = json!(Some(volumes).filter(|all| !all.is_empty()));
    let (bytes, inodes) = storage::total(holdings.on_node().chain(holdings.layers.values()));
    entry["ephemeral-storage"] =
        json!(node.map(|it| space(&Space { used: Some(bytes), inodes_used: Some(inodes), ..it })));
    entry["network"] = network(&it.network);
    entry["process_stats"] = json!(it.processes.map(|count| json!({"process_count": count})));
}

fn space(it: &Space) -> Value {
    let mut entry = json!(it);
    entry["time"] = json!(whole_seconds(it.time));
    entry
}

fn network(all: &[Interface]) -> Value {
    let counts = |Interface { name, received, sent }: &Interface| {
        json!({
            "name": name,
            "rxBytes": received.bytes,
            "rxErrors": received.errors,
            "txBytes": sent.bytes,
            "txErrors": sent.errors,
        })
    };
    if all.is_empty() {
        return Value::Null;
    }
    let mut entry = all.iter().find(|it| it.name == "eth0").map_or(json!({"name": ""}), counts);
    (entry["time"], entry["interfaces"]) = (json!(now()), all.iter().map(counts).collect());
    entry
}

/// What was not measured is left out.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(all) => {
            all.into_iter().filter(|(_, it)| !it.is_null()).map(|(key, it)| (key, without_nulls(it))).collect()
        }
        Value::Array(all) => all.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

//! Reads the layout of CPUs and memory from sysfs.

use std::path::Path;

use holdfast_core::policy::ids::{self, Ids};
use holdfast_core::policy::{Cpu, Machine, NumaNode};
use holdfast_formats::{Invalid, invalid};
use holdfast_host::layout::file_name;
use holdfast_host::machine;
use holdfast_sys::file::children;

fn text(file: &Path) -> String {
    std::fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}

fn list(file: &Path) -> Result<Ids, Invalid> {
    ids::parse(&text(file)).map_err(|cause| invalid!("{}: {cause}", file.display()))
}

fn pools(folder: &Path) -> std::collections::BTreeMap<i64, u64> {
    machine::pools(folder).into_iter().map(|(size, bytes)| (size, bytes.unsigned_abs())).collect()
}

/// Blocks. A kernel without NUMA is taken to have one node, with all of the `memory`.
pub fn read(sys: &Path, memory: i64) -> Result<Machine, Invalid> {
    let system = sys.join("devices/system");
    let mut machine = Machine::default();
    let online = list(&system.join("cpu/online"))?;
    if online.is_empty() {
        return Err(invalid!("{} lists no CPU", system.join("cpu/online").display()));
    }
    for &id in &online {
        let folder = system.join(format!("cpu/cpu{id}"));
        // Some boards give -1 for their one socket.
        let socket = text(&folder.join("topology/physical_package_id")).parse().unwrap_or(0);
        let core =
            list(&folder.join("topology/thread_siblings_list"))?.intersection(&online).next().map_or(id, |it| *it);
        let caches = children(&folder.join("cache")).unwrap_or_default();
        let cache =
            caches.iter().find(|it| text(&it.join("level")) == "3").and_then(|it| text(&it.join("id")).parse().ok());
        machine.cpus.push(Cpu { id, core, cache: cache.unwrap_or(socket), socket, node: 0 });
    }
    for folder in children(&system.join("node")).map_err(Invalid::of)? {
        let Some(id) = file_name(&folder).strip_prefix("node").and_then(|it| it.parse().ok()) else { continue };
        let cpus = list(&folder.join("cpulist"))?;
        machine.cpus.iter_mut().filter(|it| cpus.contains(&it.id)).for_each(|it| it.node = id);
        let figures = text(&folder.join("meminfo"));
        let total =
            figures.split_whitespace().skip_while(|it| *it != "MemTotal:").nth(1).and_then(|it| it.parse().ok());
        machine.nodes.push(NumaNode {
            id,
            memory: total.unwrap_or(0_u64).saturating_mul(1024),
            huge_pages: pools(&folder.join("hugepages")),
            distances: text(&folder.join("distance")).split_whitespace().filter_map(|it| it.parse().ok()).collect(),
        });
    }
    machine.nodes.sort_by_key(|it| it.id);
    if machine.nodes.is_empty() {
        let huge_pages = pools(&sys.join("kernel/mm/hugepages"));
        machine.nodes.push(NumaNode { memory: memory.unsigned_abs(), huge_pages, ..NumaNode::default() });
    }
    Ok(machine)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_caches_and_nodes_are_read_and_what_is_offline_is_not() {
        let sys = tempfile::tempdir().unwrap();
        let put = |path: &str, content: &str| {
            let file = sys.path().join("devices/system").join(path);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, format!("{content}\n")).unwrap();
        };
        assert!(read(sys.path(), 7).unwrap_err().to_string().ends_with("lists no CPU"));
        put("cpu/online", "0,2-3");
        for (id, siblings, socket) in [(0, "0,2", "-1"), (2, "0,2", "-1"), (3, "1,3", "1")] {
            put(&format!("cpu/cpu{id}/topology/thread_siblings_list"), siblings);
            put(&format!("cpu/cpu{id}/topology/physical_package_id"), socket);
        }
        put("cpu/cpu3/cache/index3/level", "3");
        put("cpu/cpu3/cache/index3/id", "5");
        assert_eq!(read(sys.path(), 7).unwrap().nodes, [NumaNode { memory: 7, ..NumaNode::default() }]);

        for (id, cpus) in [(10, "1,3"), (2, "0,2")] {
            put(&format!("node/node{id}/cpulist"), cpus);
            put(&format!("node/node{id}/meminfo"), &format!("Node {id} MemTotal:   8192 kB\nNode {id} MemFree: 1 kB"));
        }
        put("node/node10/distance", "21 10");
        put("node/node10/hugepages/hugepages-2048kB/nr_hugepages", "2");
        let machine = read(sys.path(), 7).unwrap();
        let cpus: Vec<_> = machine.cpus.iter().map(|it| [it.id, it.core, it.cache, it.socket, it.node]).collect();
        assert_eq!(cpus, [[0, 0, 0, 0, 2], [2, 0, 0, 0, 2], [3, 3, 5, 1, 10]]);
        let last =
            NumaNode { id: 10, memory: 8 << 20, huge_pages: [(2 << 20, 4 << 20)].into(), distances: vec![21, 10] };
        assert_eq!(machine.nodes[1], last);
    }
}

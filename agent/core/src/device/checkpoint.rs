//! Assignments in the kubelet's own file format, so that either agent can take over from the other.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use holdfast_formats::{Invalid, invalid};
use serde::{Deserialize, Serialize};

use super::Assignment;
use crate::spew;

/// Where the kubelet files a device that names no NUMA node.
const NO_NODE: i64 = -1;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checkpoint {
    pub assignments: Vec<Assignment>,
    /// The device ids of each resource that a plugin has served.
    pub resources: BTreeMap<String, Vec<String>>,
}

// Go writes a nil list as null, and the checksum tells that from an empty one: hence the Options.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
struct File {
    data: Data,
    checksum: u64,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    pod_device_entries: Option<Vec<Entry>>,
    registered_devices: Option<Groups<String>>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    container_name: String,
    resource_name: String,
    #[serde(rename = "DeviceIDs")]
    device_ids: Option<Groups<i64>>,
    alloc_resp: Option<String>,
    /// Our addition. The kubelet skips it, so it is outside the checksum.
    #[serde(rename = "BootID", default, skip_serializing_if = "Option::is_none")]
    boot_id: Option<String>,
}

type Groups<K> = BTreeMap<K, Option<Vec<String>>>;

impl Checkpoint {
    pub fn decode(bytes: &[u8]) -> Result<Self, Invalid> {
        let File { data, checksum } = serde_json::from_slice(bytes).map_err(Invalid::of)?;
        if data.checksum()? != checksum {
            return Err("its checksum does not match its content".into());
        }
        let assignments = data.pod_device_entries.into_iter().flatten().map(Entry::into_assignment);
        let resources = data.registered_devices.into_iter().flatten();
        Ok(Self {
            assignments: assignments.collect::<Result<_, _>>()?,
            resources: resources.map(|(name, ids)| (name, ids.unwrap_or_default())).collect(),
        })
    }

    pub fn encode(&self) -> Result<Vec<u8>, Invalid> {
        let data = Data {
            pod_device_entries: Some(self.assignments.iter().map(Entry::new).collect()),
            registered_devices: Some(
                self.resources.iter().map(|(name, ids)| (name.clone(), Some(ids.clone()))).collect(),
            ),
        };
        serde_json::to_vec(&File { checksum: data.checksum()?, data }).map_err(Invalid::of)
    }
}

impl Entry {
    fn new(assignment: &Assignment) -> Self {
        let mut by_node = Groups::new();
        for (id, nodes) in &assignment.devices {
            for &node in if nodes.is_empty() { &[NO_NODE][..] } else { nodes } {
                by_node.entry(node).or_default().get_or_insert_default().push(id.clone());
            }
        }
        Self {
            pod_uid: assignment.pod.clone(),
            container_name: assignment.container.clone(),
            resource_name: assignment.resource.clone(),
            device_ids: Some(by_node),
            alloc_resp: Some(STANDARD.encode(&assignment.answer)),
            boot_id: assignment.boot.clone(),
        }
    }

    fn into_assignment(self) -> Result<Assignment, Invalid> {
        let answer = self.answer()?.unwrap_or_default();
        let mut devices = BTreeMap::<_, Vec<_>>::new();
        for (node, ids) in self.device_ids.into_iter().flatten() {
            for id in ids.into_iter().flatten() {
                devices.entry(id).or_default().extend((node != NO_NODE).then_some(node));
            }
        }
        let Self { pod_uid: pod, container_name: container, resource_name: resource, boot_id: boot, .. } = self;
        Ok(Assignment { pod, container, resource, devices, answer, boot })
    }

    fn answer(&self) -> Result<Option<Vec<u8>>, Invalid> {
        self.alloc_resp.as_ref().map(|text| STANDARD.decode(text)).transpose().map_err(|e| invalid!("AllocResp: {e}"))
    }

    fn dump(&self) -> Result<String, Invalid> {
        Ok(format!(
            "{{PodUID:(string){} ContainerName:(string){} ResourceName:(string){} \
             DeviceIDs:(checkpoint.DevicesPerNUMA){} AllocResp:([]uint8){}}}",
            self.pod_uid,
            self.container_name,
            self.resource_name,
            dump_groups(&self.device_ids),
            dump_list(self.answer()?),
        ))
    }
}

impl Data {
    fn checksum(&self) -> Result<u64, Invalid> {
        let entries =
            self.pod_device_entries.as_ref().map(|all| all.iter().map(Entry::dump).collect::<Result<Vec<_>, _>>());
        let text = format!(
            "(checkpoint.checkpointData){{PodDeviceEntries:([]checkpoint.PodDevicesEntry){} \
             RegisteredDevices:(map[string][]string){}}}",
            dump_list(entries.transpose()?),
            dump_groups(&self.registered_devices),
        );
        Ok(spew::checksum(&text))
    }
}

fn dump_list(items: Option<impl IntoIterator<Item: ToString>>) -> String {
    items.map_or("<nil>".into(), spew::list)
}

fn dump_groups<K: std::fmt::Display>(groups: &Option<Groups<K>>) -> String {
    groups.as_ref().map_or("<nil>".into(), |groups| spew::map(groups, |ids| dump_list(ids.as_ref())))
}

#[cfg(test)]
mod tests {
    use super::*;

    // Written by kubelet 1.34.3.
    const UNUSED: &str = concat!(
        r#"{"Data":{"PodDeviceEntries":null,"RegisteredDevices":{"lab.test/numa":["n0","n\u003c1\u003e","n2"],"#,
        r#""lab.test/sensor":["sensor-0","sensor-1"]}},"Checksum":4081713240}"#,
    );
    const IN_USE: &str = concat!(
        r#"{"Data":{"PodDeviceEntries":[{"PodUID":"ad6f5b1e-b8f6-44bd-a367-444e93464a6f","ContainerName":"main","#,
        r#""ResourceName":"lab.test/sensor","DeviceIDs":{"-1":["sensor-0"]},"#,
        r#""AllocResp":"ChIKBlNFTlNPUhIIc2Vuc29yLTA="},{"PodUID":"ad6f5b1e-b8f6-44bd-a367-444e93464a6f","#,
        r#""ContainerName":"main","ResourceName":"lab.test/numa","#,
        r#""DeviceIDs":{"-1":["n2"],"10":["n0"],"2":["n0","n\u003c1\u003e"]},"AllocResp":""}],"#,
        r#""RegisteredDevices":{"lab.test/numa":["n0","n\u003c1\u003e","n2"],"#,
        r#""lab.test/sensor":["sensor-0","sensor-1"]}},"Checksum":3751715483}"#,
    );

    #[test]
    fn the_kubelets_file_is_read_and_written_again_as_it_was() {
        assert_eq!(Checkpoint::decode(UNUSED.as_bytes()).unwrap().resources["lab.test/numa"], ["n0", "n<1>", "n2"]);
        let read = Checkpoint::decode(IN_USE.as_bytes()).unwrap();
        assert!(read.assignments[0].answer.ends_with(b"sensor-0"));
        assert_eq!(Vec::from_iter(read.assignments[1].devices.values().cloned()), [vec![2, 10], vec![], vec![2]]);
        let json = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
        assert_eq!(json(&read.encode().unwrap()), json(IN_USE.as_bytes()));
    }

    #[test]
    fn an_altered_or_cut_file_is_refused() {
        let altered = IN_USE.replace("main", "mein");
        assert_eq!(
            Checkpoint::decode(altered.as_bytes()).unwrap_err(),
            "its checksum does not match its content".into()
        );
        assert!((0..IN_USE.len()).all(|end| Checkpoint::decode(&IN_USE.as_bytes()[..end]).is_err()));
    }

    #[test]
    fn what_is_written_reads_back() {
        let devices = [("a", vec![]), ("b", vec![2, 10]), ("c", vec![2])].map(|(id, nodes)| (id.into(), nodes)).into();
        let one =
            Assignment { pod: "p".into(), devices, answer: vec![0, 255], boot: Some("b".into()), ..Default::default() };
        let checkpoint = Checkpoint { assignments: vec![one], resources: [("r".into(), vec![])].into() };
        assert_eq!(Checkpoint::decode(&checkpoint.encode().unwrap()), Ok(checkpoint));
    }
}

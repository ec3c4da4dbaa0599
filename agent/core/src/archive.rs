//! The names of the images in an archive, as containerd will give them.

use holdfast_formats::{Invalid, invalid};
use serde_json::Value;

use crate::pod::image::in_full;

/// The files of an archive that name its images: OCI's, and that of `docker save`.
pub const LISTS: [&str; 2] = ["index.json", "manifest.json"];

/// A runtime finds an image only under its full name, which an OCI archive need not give.
#[derive(Debug, PartialEq)]
pub struct Name {
    pub stored: String,
    pub full: String,
}

/// From the content of [`LISTS`], of which OCI's wins.
pub fn names(lists: &[Option<Vec<u8>>; 2]) -> Result<Vec<Name>, Invalid> {
    let (file, bytes) = (LISTS.into_iter().zip(lists).find_map(|(file, bytes)| Some((file, bytes.as_ref()?))))
        .ok_or("it is no image archive: it has neither index.json nor manifest.json")?;
    let list: Value = serde_json::from_slice(bytes).map_err(|error| invalid!("its {file} is damaged: {error}"))?;
    fn items(value: &Value) -> impl Iterator<Item = &Value> {
        value.as_array().into_iter().flatten()
    }
    let of_oci = items(&list["manifests"]).filter_map(|it| {
        let notes = &it["annotations"];
        // A reference with none of these is a bare tag.
        let reference = notes["org.opencontainers.image.ref.name"].as_str().filter(|it| it.contains(['/', ':', '@']));
        let stored = notes["io.containerd.image.name"].as_str().or(reference)?;
        Some(in_full(stored).map(|full| Name { stored: stored.into(), full }))
    });
    let tags = items(&list).flat_map(|it| items(&it["RepoTags"])).filter_map(Value::as_str);
    of_oci.chain(tags.map(|tag| in_full(tag).map(|full| Name { stored: full.clone(), full }))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_tools_way_of_naming_is_read() {
        let bytes = |value: Value| Some(value.to_string().into_bytes());
        let oci = |key: &str, name: &str| bytes(json!({"manifests": [{"annotations": {key: name}}, {}]}));
        let docker = || bytes(json!([{"RepoTags": ["till:2"]}, {"RepoTags": null}]));
        let full = "docker.io/library/till:2";
        let reference = "org.opencontainers.image.ref.name";
        for (lists, expected) in [
            ([oci("io.containerd.image.name", "a.example/b:1"), docker()], vec![("a.example/b:1", "a.example/b:1")]),
            ([oci(reference, "till:2"), None], vec![("till:2", full)]),
            ([oci(reference, "latest"), None], vec![]),
            ([None, docker()], vec![(full, full)]),
        ] {
            let found = names(&lists).unwrap();
            assert_eq!(Vec::from_iter(found.iter().map(|it| (&*it.stored, &*it.full))), expected);
        }
        for lists in [[None, None], [Some(b"{".into()), None], [oci(reference, "a b:1"), None]] {
            assert!(names(&lists).is_err());
        }
    }
}

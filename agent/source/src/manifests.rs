//! The static pods of one source: for each of its files, the last version that was good.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use holdfast_core::model::{Origin, Pod, PodUid};
use holdfast_core::pod::manifest::{Host, StaticPod, as_static, declarations};
use holdfast_core::pod::roster::{Trust, clash};
use holdfast_core::volume::declared::Declaration;
use holdfast_formats::{Invalid, document};
use holdfast_host::task::{Complaint, lock};
use holdfast_store::Store;
use holdfast_store::disk::Shelf;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::takeover::Predecessors;

/// What a source found under one name.
pub enum Reading {
    Bytes(Vec<u8>),
    Failed(String),
    /// Its writer has not finished, so whatever it holds now means nothing.
    Unfinished,
}

#[derive(Serialize, Deserialize)]
struct Record {
    origin: Origin,
    name: String,
    documents: Vec<Value>,
    adopted: Adopted,
    seniority: u64,
}

/// The UID that the kubelet gave a pod, by the UID that its content gives it.
type Adopted = BTreeMap<PodUid, PodUid>;

#[derive(Default)]
struct File {
    /// `None` until a version could be read.
    pods: Option<Vec<Arc<StaticPod>>>,
    declared: Vec<Declaration>,
    adopted: Adopted,
    /// Counts up in the order in which files were first read.
    seniority: u64,
    complaint: Complaint,
}

pub struct Manifests {
    origin: Origin,
    node: String,
    standalone: bool,
    store: Arc<Store>,
    files: BTreeMap<String, File>,
    clashes: Complaint,
    /// Consulted at the first reading alone.
    pub predecessors: Predecessors,
}

/// `adopt` may give a pod another UID than its content's.
fn read(
    documents: &[Value],
    origin: Origin,
    node: Host<'_>,
    mut adopt: impl FnMut(&Pod) -> Option<PodUid>,
) -> Result<(Vec<Arc<StaticPod>>, Vec<Declaration>), Invalid> {
    let (declared, documents) = declarations(documents, node)?;
    let one = |document: &Value| {
        let it = as_static(document.clone(), origin, node)?;
        let mut document = document.clone();
        let Some(uid) = adopt(&it.pod) else { return Ok(Arc::new(it)) };
        document["metadata"]["uid"] = uid.as_str().into();
        as_static(document, origin, node).map(Arc::new)
    };
    Ok((documents.into_iter().map(one).collect::<Result<_, _>>()?, declared))
}

fn refusal(pods: &[Arc<StaticPod>]) -> Option<String> {
    pods.iter().find(|it| !it.pod.refusals.is_empty()).map(|it| it.pod.refusals.join("; "))
}

impl Manifests {
    pub fn open(origin: Origin, node: Host<'_>, store: Arc<Store>) -> Self {
        let records = store.disk.load::<Record>(Shelf::Manifests).filter(|it| it.origin == origin);
        let file = |Record { name, documents, adopted, seniority, .. }| {
            let (pods, declared) = read(&documents, origin, node, |pod| adopted.get(pod.uid()).cloned()).ok().unzip();
            (name, File { pods, declared: declared.unwrap_or_default(), adopted, seniority, ..File::default() })
        };
        let files = records.map(file).collect();
        let predecessors = Predecessors::default();
        let Host { node, standalone } = node;
        Self { origin, node: node.into(), standalone, files, store, clashes: Complaint::default(), predecessors }
    }

    /// Takes in everything that the source holds now. A name that is not among these is gone.
    pub fn update(&mut self, readings: BTreeMap<String, Reading>) {
        let before = self.uids(|_| true);
        for (name, _) in self.files.extract_if(.., |name, _| !readings.contains_key(name)) {
            self.store.disk.remove(Shelf::Manifests, &name);
        }
        for (name, reading) in readings {
            self.take(name, reading);
        }
        self.predecessors = Predecessors::default();
        let after = self.uids(|_| true);
        self.store.roster.send_if_modified(|roster| {
            roster.withdrawn.retain(|uid| !after.contains(uid));
            roster.withdrawn.extend(before.difference(&after).cloned());
            before != after
        });
        let whole =
            self.files.values().all(|file| file.pods.is_some()) && !self.store.disk.is_partial(&[Shelf::Manifests]);
        self.publish(if whole { Trust::Synced } else { Trust::Partial });
    }

    /// The pods of the files with such a name.
    pub fn uids(&self, is_meant: impl Fn(&str) -> bool) -> BTreeSet<PodUid> {
        let files = self.files.iter().filter(|(name, _)| is_meant(name));
        files.flat_map(|(_, file)| file.pods.iter().flatten()).map(|it| it.pod.uid().clone()).collect()
    }

    fn take(&mut self, name: String, reading: Reading) {
        let seniority = self.files.values().map(|it| it.seniority).max().unwrap_or(0).saturating_add(1);
        let file = self.files.entry(name.clone()).or_insert_with(|| File { seniority, ..File::default() });
        let documents = match reading {
            Reading::Unfinished => return,
            Reading::Failed(why) => Err(why.into()),
            // Saving a file empties it first, and a power cut can leave it so. A URL says "no pods" this way.
            Reading::Bytes(bytes) if bytes.iter().all(u8::is_ascii_whitespace) && self.origin == Origin::File => {
                Err("it is empty".into())
            }
            Reading::Bytes(bytes) => document::read(&bytes).map_err(Invalid::of),
        };
        let mut adopted = Adopted::new();
        let adopt = |pod: &Pod| {
            let uid = self.predecessors.uid(&pod.title(), &name).or(file.adopted.get(pod.uid()).cloned());
            uid.inspect(|uid| adopted.extend([(pod.uid().clone(), uid.clone())]))
        };
        let host = Host { node: &self.node, standalone: self.standalone };
        let found = documents.and_then(|documents| Ok((read(&documents, self.origin, host, adopt)?, documents)));
        let has_any = |pods: &[_]| !pods.is_empty() || !file.declared.is_empty();
        let has_good = file.pods.as_deref().is_some_and(|pods| has_any(pods) && refusal(pods).is_none());
        let why = match found {
            // A file that is cut short after its opening comment has no documents, and no error either.
            Ok((_, documents)) if documents.is_empty() && has_good && self.origin == Origin::File => {
                "it holds no pod".into()
            }
            Ok(((pods, declared), documents)) => match refusal(&pods) {
                Some(why) if has_good => why,
                // With no good version to keep, a refused pod is listed, so that its mirror shows the cause.
                _ => {
                    if file.pods.as_ref() != Some(&pods) || file.declared != declared {
                        let record = Record {
                            origin: self.origin,
                            name: name.clone(),
                            documents,
                            adopted: adopted.clone(),
                            seniority: file.seniority,
                        };
                        // A record that was not read may hold the UID under which the pod has its volumes.
                        if self.store.disk.check_loaded(Shelf::Manifests, &name).is_ok() {
                            self.store.disk.set(Shelf::Manifests, &name, Some(&record));
                        }
                        (file.pods, file.declared, file.adopted) = (Some(pods), declared, adopted);
                    }
                    file.complaint.clear();
                    return;
                }
            },
            Err(why) => why.to_string(),
        };
        let kept = if has_good { "; its last good version stays in force" } else { "" };
        file.complaint.raise(format!("manifest {name}: {why}{kept}"));
    }

    /// Lists the pods. Of two that clash, the senior file's wins, so a stray copy changes nothing.
    pub fn publish(&mut self, trust: Trust) {
        let mut all: Vec<_> =
            self.files.iter().flat_map(|(name, file)| file.pods.iter().flatten().map(move |it| (name, it))).collect();
        all.sort_by_key(|(name, _)| self.files.get(*name).map(|file| file.seniority));
        let mut chosen = Vec::<(&String, &Arc<StaticPod>)>::new();
        let mut clashes = Vec::new();
        for (name, it) in all {
            match chosen.iter().find(|(_, other)| clash(&other.pod, &it.pod)) {
                Some((first, _)) => {
                    clashes.push(format!("manifest {name}: pod {} is ignored, as {first} has it too", it.pod.title()))
                }
                None => chosen.push((name, it)),
            }
        }
        match clashes.is_empty() {
            true => drop(self.clashes.clear()),
            false => self.clashes.raise(clashes.join("; ")),
        }
        let complaints = self.files.values().map(|it| &it.complaint).chain([&self.clashes]);
        lock(&self.store.faults).insert(self.origin, complaints.filter_map(Complaint::standing).collect());
        let mut files: Vec<&File> = self.files.values().collect();
        files.sort_by_key(|it| it.seniority);
        let declared: Vec<_> = files.into_iter().flat_map(|it| it.declared.clone()).collect();
        self.store.declared.send_if_modified(|all| all.insert(self.origin, declared.clone()) != Some(declared));
        let pods: Vec<_> = chosen.into_iter().map(|(_, it)| it.clone()).collect();
        self.store.roster.send_if_modified(|roster| {
            let trusted = roster.trust.insert(self.origin, trust);
            roster.statics.insert(self.origin, pods.clone()) != Some(pods) || trusted != Some(trust)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str =
        "# web\napiVersion: v1\nkind: Pod\nmetadata: {name: web}\nspec:\n  containers:\n  - name: a\n    image: i\n";

    fn feed(manifests: &mut Manifests, files: &[(&str, &str)]) -> Vec<String> {
        manifests.update(
            files.iter().map(|(name, text)| (name.to_string(), Reading::Bytes(text.as_bytes().into()))).collect(),
        );
        let roster = manifests.store.roster.borrow();
        roster.static_pods().iter().map(|it| it.pod.spec.containers[0].image.clone()).collect()
    }

    #[tokio::test]
    async fn a_manifest_cut_short_anywhere_keeps_its_last_good_pod_across_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let open = || {
            Manifests::open(
                Origin::File,
                Host::clustered("n"),
                Arc::new(Store::open(folder.path(), false, &[]).unwrap()),
            )
        };
        let mut first = open();
        assert_eq!(feed(&mut first, &[("web", GOOD)]), ["i"]);
        first.store.disk.flush().await.unwrap();
        let mut second = open();
        for length in 0..GOOD.len() {
            assert_eq!(feed(&mut second, &[("web", &GOOD[..length])]), ["i"], "{:?}", &GOOD[..length]);
        }
        assert_eq!(feed(&mut second, &[]), [""; 0]);
    }

    #[tokio::test]
    async fn a_stray_copy_that_sorts_first_beats_neither_the_file_nor_an_edit_of_it() {
        let folder = tempfile::tempdir().unwrap();
        let open = || {
            Manifests::open(
                Origin::File,
                Host::clustered("n"),
                Arc::new(Store::open(folder.path(), false, &[]).unwrap()),
            )
        };
        let mut manifests = open();
        let edited = GOOD.replace("image: i", "image: new");
        feed(&mut manifests, &[("web", GOOD)]);
        assert_eq!(feed(&mut manifests, &[("a-copy", GOOD), ("web", &edited)]), ["new"]);
        manifests.store.disk.flush().await.unwrap();
        assert_eq!(feed(&mut open(), &[("a-copy", GOOD), ("web", &edited)]), ["new"]);
    }

    #[tokio::test]
    async fn a_file_that_is_no_manifest_shields_only_pods_that_were_never_known() {
        let folder = tempfile::tempdir().unwrap();
        let mut manifests = Manifests::open(
            Origin::File,
            Host::clustered("n"),
            Arc::new(Store::open(folder.path(), false, &[]).unwrap()),
        );
        feed(&mut manifests, &[("README", "words"), ("web", GOOD)]);
        let uid = manifests.uids(|_| true).pop_first().unwrap();
        feed(&mut manifests, &[("README", "words")]);
        let roster = manifests.store.roster.borrow();
        assert!(roster.may_remove(&uid, Some(Origin::File)) && !roster.may_remove(&"other".into(), Some(Origin::File)));
    }
}

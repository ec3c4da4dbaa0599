//! Errors in each read of the store.

use holdfast_core::local::item::{Id, Kind};
use holdfast_core::model::{Data, Name, Object};

use super::broken::Broken;
use super::vault::Lock;
use super::*;
use crate::local::{self, Applied, Record};

fn pod() -> Value {
    let sources = json!([{"secretRef": {"name": "s"}}, {"configMapRef": {"name": "c"}}]);
    json!({"metadata": {"name": "p", "namespace": "n", "uid": "u1"},
        "spec": {"enableServiceLinks": false, "containers": [{"name": "main", "image": "i", "envFrom": sources}]}})
}

fn secret() -> Key {
    Key::Secret(Name::new("n", "s"))
}

fn data() -> Entry {
    Entry::Found(Object::Data(Data { values: [("k".into(), "v".into())].into(), ..Data::default() }))
}

/// A store with a held pod, its status and objects, a local Secret, and a claim's history.
async fn filled() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), true, &[]).unwrap();
    for shelf in [Shelf::Pods, Shelf::Held] {
        store.disk.set(shelf, "u1", Some(&pod()));
    }
    store.store_term(Some(
        &holdfast_core::hold::Term::new(holdfast_core::hold::LONGEST, "", "", Default::default()).unwrap(),
    ));
    store.store_status(&"u1".into(), Some(&PodStatus::default()));
    store.store_node(&json!({}));
    store.remember(|it| it.bound.extend([("claim".into(), "volume".into())]));
    store.need(&decode_from_api(&mut pod()), &Arc::default());
    [secret(), Key::ConfigMap(Name::new("n", "c"))].iter().for_each(|key| store.put(key, data()));
    let id = Id::typed(Kind::Secret, "only-copy", None).unwrap();
    let record = Record::new(&store, id.clone(), id.tidy(json!({"kind": "Secret", "stringData": {"k": "v"}})), 0);
    local::commit(&store, &[(id, Some(record.unwrap()))], &[]).await.unwrap();
    store.disk.flush().await.unwrap();
    folder
}

/// Every file of the store with its content, and every shelf.
fn contents(own: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let children = |folder: &Path| holdfast_sys::file::children(folder).unwrap();
    let all = children(&own.join("store/v1")).into_iter().flat_map(|shelf| children(&shelf).into_iter().chain([shelf]));
    all.map(|path| (path.clone(), std::fs::read(path).unwrap_or_default())).collect()
}

/// Starts as the agent does, and lets it write what it will.
async fn start(own: &Path) -> Store {
    let store = Store::open(own, true, &[]).unwrap();
    Applied::open(&store, "node");
    store.remember(|_| ());
    let _ = store.disk.flush().await;
    store
}

#[tokio::test]
async fn no_failed_read_or_listing_changes_the_store() {
    let folder = filled().await;
    let before = contents(folder.path());
    assert_eq!(before.len(), 17);
    // Were either read, the other would keep the pod's objects.
    let pods = [Shelf::Pods, Shelf::Held].map(|shelf| Disk::open(folder.path()).path(shelf, "u1"));
    for paths in before.keys().map(std::slice::from_ref).chain([&pods[..]]) {
        let broken = Vec::from_iter(paths.iter().map(|it| Broken::new(it)));
        let store = start(folder.path()).await;
        assert!(broken.iter().all(Broken::stands), "{paths:?}");
        let reported = Mutex::new(None);
        let mut mended = Box::pin(recovery::await_mended(&store, folder.path(), |it| *lock(&reported) = it));
        assert!(futures_util::FutureExt::now_or_never(&mut mended).is_none());
        assert!(lock(&reported).as_ref().unwrap().starts_with("cannot read"), "{paths:?}");
        drop(broken);
        assert_eq!(contents(folder.path()), before, "{paths:?}");
    }
    let store = start(folder.path()).await;
    assert_eq!(store.read(|objects| objects.0.get(&secret()).cloned()), Some(data()));
    assert_eq!(local::secrets_in(folder.path()).unwrap(), ["v".into()]);
}

#[tokio::test]
async fn a_lost_key_is_replaced_only_once_nothing_is_sealed_under_it() {
    let folder = filled().await;
    let key = Disk::open(folder.path()).path(Shelf::Node, vault::RECORD);
    let whole = std::fs::read(&key).unwrap();
    std::fs::write(&key, "{").unwrap();
    for _ in 0..2 {
        assert_eq!((start(folder.path()).await.vault.lock, key.exists()), (Some(Lock::Lost), false));
    }
    std::fs::write(&key, whole).unwrap();
    assert_eq!(start(folder.path()).await.read(|objects| objects.0.get(&secret()).cloned()), Some(data()));
    assert_eq!(local::secrets_in(folder.path()).unwrap(), ["v".into()]);

    std::fs::remove_file(&key).unwrap();
    let store = start(folder.path()).await;
    store.put(&secret(), data());
    store.disk.flush().await.unwrap();
    assert_eq!(start(folder.path()).await.vault.lock, Some(Lock::Lost), "the local Secret is left");
    local::commit(&store, &[(Id::typed(Kind::Secret, "only-copy", None).unwrap(), None)], &[]).await.unwrap();
    assert_eq!((start(folder.path()).await.vault.lock, key.exists()), (None, true));
}

#[tokio::test(start_paused = true)]
async fn a_secret_that_came_while_the_key_was_unread_is_stored_by_the_next_start_of_a_pod_or_of_the_agent() {
    for is_a_pods_start in [true, false] {
        let folder = filled().await;
        let key = Disk::open(folder.path()).path(Shelf::Node, vault::RECORD);
        let whole = std::fs::read(&key).unwrap();
        let _broken = Broken::new(&key);
        let store = start(folder.path()).await;
        let newer = Entry::Found(Object::Data(Data::default()));
        store.release_pods(&["u1".into()]).await;
        store.put(&secret(), newer.clone());
        holdfast_sys::file::write_durably(&key, &whole, 0o600).unwrap();
        match is_a_pods_start {
            true => store.flush_pod(&decode_from_api(&mut pod())).await.unwrap(),
            false => {
                recovery::await_mended(&store, folder.path(), drop).await;
                store.disk.flush().await.unwrap();
            }
        }
        assert_eq!(start(folder.path()).await.read(|objects| objects.0.get(&secret()).cloned()), Some(newer));
    }
}

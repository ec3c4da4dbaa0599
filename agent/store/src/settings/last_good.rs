//! The settings files with which the agent last started, which stand in for ones that it cannot start with.

use std::path::{Path, PathBuf};

use holdfast_core::model::Bytes;
use holdfast_core::settings::File;
use holdfast_host::layout::Layout;
use serde::{Deserialize, Serialize};

use super::{Error, Files, Named};
use crate::disk::{Disk, Shelf, peek_one};

const RECORD: &str = "settings";

type Text = (PathBuf, Bytes);

/// Each half has the paths that the flags gave it, and serves only under the same.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    config_flag: Option<PathBuf>,
    config_dir_flag: Option<PathBuf>,
    config: Option<Text>,
    drop_ins: Vec<Text>,
    own_flag: Option<PathBuf>,
    own: Option<Text>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    setup: Option<Text>,
}

/// Notes that the agent has started with these.
pub fn store(disk: &Disk, named: &Named, files: &Files) {
    let text = |file: &File| (file.path.clone(), Bytes(file.bytes.as_slice().into()));
    let record = Record {
        config_flag: named.config.clone(),
        config_dir_flag: named.config_dir.clone(),
        config: files.config.as_ref().map(text),
        drop_ins: files.drop_ins.iter().map(text).collect(),
        own_flag: named.own.clone(),
        own: files.own.as_ref().map(text),
        setup: files.setup.as_ref().map(text),
    };
    // So that a damaged one is reported, like any other record.
    disk.load_one::<Record>(Shelf::Node, RECORD);
    disk.set(Shelf::Node, RECORD, Some(&record));
}

/// What to start with, in order: the files as they are, then with as few as possible of them replaced. Blocks.
pub fn candidates(named: &Named, root: &Path) -> Vec<Result<Files, Error>> {
    let own_folder = Layout { root: root.into(), logs: PathBuf::new() }.own();
    let record = peek_one(&own_folder, RECORD).and_then(|it| Record::deserialize(it).ok());
    let file = |(path, bytes): Text| File { path, bytes: bytes.0.to_vec() };
    let mut kubelets = vec![named.read_kubelets()];
    let mut owns = vec![named.read_own()];
    if let Some(it) = record {
        let config = it.config.map(file);
        let drop_ins = it.drop_ins.into_iter().map(file).collect();
        if (&it.config_flag, &it.config_dir_flag) == (&named.config, &named.config_dir) {
            kubelets.push(Ok(Files { config, drop_ins, ..Files::default() }));
        }
        let own = Files { own: it.own.map(file), setup: it.setup.map(file), ..Files::default() };
        owns.extend((it.own_flag == named.own).then_some(Ok(own)));
    }
    let mut all = Vec::new();
    for (kubelets, own) in kubelets.iter().flat_map(|kubelets| owns.iter().map(move |own| (kubelets, own))) {
        let files = kubelets.clone().and_then(|it| Ok(it.with(own.clone()?)));
        if !all.contains(&files) {
            all.push(files);
        }
    }
    all
}

//! The checksum of the kubelet's state files, which is a hash of the text in which the spew library prints a Go value.

use std::fmt::Display;

/// 32-bit FNV-1a.
pub fn checksum(text: &str) -> u64 {
    text.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)).into()
}

pub fn list(items: impl IntoIterator<Item: ToString>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(" "))
}

/// The entries must be in the order of their keys.
pub fn map<K: Display, V, T: Display>(entries: impl IntoIterator<Item = (K, V)>, print: impl Fn(V) -> T) -> String {
    format!("map{}", list(entries.into_iter().map(|(key, value)| format!("{key}:{}", print(value)))))
}

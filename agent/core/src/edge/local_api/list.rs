//! A list that was given to a caller, kept current by that caller's watches.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::encoding::{Change, Encoding, Event, Item, Metadata, Type};
use super::{Piece, proto};

/// About what an item costs in memory besides its name and bytes.
const OVERHEAD: usize = 128;

#[derive(Clone, Debug, PartialEq)]
pub struct List {
    pub encoding: Encoding,
    /// The list's own type, such as `PodList`.
    pub of: Type,
    /// The `resourceVersion` up to which it is known to be whole; zero where that is not a number.
    pub version: u64,
    /// Its content has been the same since this version.
    pub changed: u64,
    /// The version and the bytes of each item, by name.
    pub items: BTreeMap<String, (u64, Piece)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applied {
    Changed,
    Same,
    /// The watch began after the list ended, and what happened between is not known.
    Gap,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct JsonPage<'a> {
    metadata: Metadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

impl List {
    pub fn empty(encoding: Encoding) -> Self {
        Self { encoding, of: Type::default(), version: 0, changed: 0, items: BTreeMap::new() }
    }

    /// One page, and the token for the next, which is empty after the last. A table is a page with no items.
    pub fn parse(encoding: Encoding, answer: &[u8]) -> Option<(Self, String)> {
        let (of, content) = encoding.open(answer)?;
        let (version, next, parts): (_, _, Vec<&[u8]>) = match encoding {
            Encoding::Json => {
                let JsonPage { metadata, items } = serde_json::from_slice(content).ok()?;
                (
                    metadata.resource_version,
                    metadata.next,
                    items.iter().flatten().map(|it| it.get().as_bytes()).collect(),
                )
            }
            Encoding::Protobuf => {
                let metadata = proto::bytes(content, 1)?;
                let fields = proto::fields(content)?;
                let items = fields.iter().filter(|it| it.number == 2).map(|it| it.content).collect();
                (proto::text(metadata, 2)?, proto::text(metadata, 3)?, items)
            }
        };
        let version = version.parse().unwrap_or(0);
        let mut list = Self { encoding, of, version, changed: version, items: BTreeMap::new() };
        for part in &parts {
            list.put(encoding.item(part)?);
        }
        // Items that share a name would be lost.
        (list.items.len() == parts.len()).then_some((list, next))
    }

    fn put(&mut self, item: Item) {
        self.items.insert(item.name, (item.version, item.bytes));
    }

    pub fn item_type(&self) -> Type {
        Type { kind: self.of.kind.strip_suffix("List").unwrap_or(&self.of.kind).into(), ..self.of.clone() }
    }

    pub fn size(&self) -> usize {
        self.items.iter().map(|(name, (_, bytes))| name.len() + bytes.len() + OVERHEAD).sum()
    }

    /// Whether both hold the same objects. The same version of one is written differently in a list and an event.
    pub fn has_same_items(&self, other: &Self) -> bool {
        let is_in_other = |(name, (version, bytes)): (&String, &(u64, Piece))| {
            other.items.get(name).is_some_and(|it| it.0 == *version && (*version != 0 || it.1 == *bytes))
        };
        self.items.len() == other.items.len() && self.items.iter().all(is_in_other)
    }

    /// Takes in the next event of a watch that had got as far as `position`. Several watches may feed one list.
    pub fn apply(&mut self, position: u64, event: Event) -> Applied {
        if position > self.version {
            return Applied::Gap;
        }
        if event.item.version <= self.version {
            return Applied::Same;
        }
        self.version = event.item.version;
        match event.change {
            Change::Put => self.put(event.item),
            Change::Deleted => drop(self.items.remove(&event.item.name)),
            Change::Bookmark { .. } => return Applied::Same,
        }
        self.changed = self.version;
        Applied::Changed
    }

    /// Builds the list from the events with which a watch tells the present state. Returns whether it is whole.
    pub fn gather(&mut self, Event { change, of, item }: Event) -> bool {
        (self.of, self.version, self.changed) = (Type { kind: of.kind + "List", ..of }, item.version, item.version);
        match change {
            Change::Put => self.put(item),
            Change::Deleted => drop(self.items.remove(&item.name)),
            Change::Bookmark { ends_initial } => return ends_initial,
        }
        false
    }

    pub fn version_text(&self) -> String {
        if self.version == 0 { String::new() } else { self.version.to_string() }
    }

    /// The answer to a list request, in one page that shares its items with this list.
    pub fn render(&self, version: &str) -> Vec<Piece> {
        self.render_page(version, "")
    }

    /// `next` is the token of the page that follows, if one does.
    pub(super) fn render_page(&self, version: &str, next: &str) -> Vec<Piece> {
        let mut pieces = Vec::<Piece>::new();
        let items = self.items.values().map(|(_, bytes)| bytes.clone());
        if self.encoding == Encoding::Protobuf {
            let next = if next.is_empty() { Vec::new() } else { proto::nested(3, next) };
            pieces.push(proto::nested(1, [proto::nested(2, version), next].concat()).into());
            pieces.extend(items.flat_map(|item| [proto::head(2, item.len()).into(), item]));
            pieces.insert(0, Encoding::envelope(&self.of, pieces.iter().map(|it| it.len()).sum()).into());
            return pieces;
        }
        let kind = json!(self.of.kind);
        let api = json!(self.of.api_version);
        let mut metadata = json!({"resourceVersion": version});
        if !next.is_empty() {
            metadata["continue"] = next.into();
        }
        pieces.push(format!(r#"{{"kind":{kind},"apiVersion":{api},"metadata":{metadata},"items":["#).as_bytes().into());
        let comma = Piece::from(*b",");
        pieces.extend(items.flat_map(|item| [comma.clone(), item]).skip(1));
        pieces.push(Piece::from(*b"]}\n"));
        pieces
    }
}

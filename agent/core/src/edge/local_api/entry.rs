//! One cached answer, and its form on disk.

use serde::{Deserialize, Serialize};

use super::Piece;
use super::encoding::Encoding;
use super::list::List;

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Whole(Whole),
    List(List),
}

/// An answer that is served as it came.
#[derive(Clone, Debug, PartialEq)]
pub struct Whole {
    pub status: u16,
    pub media: String,
    pub body: Piece,
}

/// The first line of a record. The answer follows.
#[derive(Serialize, Deserialize)]
enum Head {
    Whole { status: u16, media: String },
    List { media: String, changed: u64 },
}

impl Entry {
    pub fn list(&self) -> Option<&List> {
        match self {
            Self::List(list) => Some(list),
            Self::Whole(_) => None,
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Whole(whole) => whole.media.len() + whole.body.len(),
            Self::List(list) => list.size(),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let (head, pieces) = match self {
            Self::Whole(it) => (Head::Whole { status: it.status, media: it.media.clone() }, vec![it.body.clone()]),
            Self::List(it) => {
                (Head::List { media: it.encoding.media().into(), changed: it.changed }, it.render(&it.version_text()))
            }
        };
        let mut bytes = serde_json::to_vec(&head).unwrap_or_default();
        bytes.push(b'\n');
        pieces.iter().for_each(|piece| bytes.extend_from_slice(piece));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (head, body) = bytes.split_at(bytes.iter().position(|byte| *byte == b'\n')? + 1);
        Some(match serde_json::from_slice(head).ok()? {
            Head::Whole { status, media } => Self::Whole(Whole { status, media, body: body.into() }),
            Head::List { media, changed } => {
                Self::List(List { changed, ..List::parse(Encoding::of(&media)?, body)?.0 })
            }
        })
    }
}

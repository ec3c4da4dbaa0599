//! The answers that the node gives by itself.
//!
//! Clients pass over an update that leaves an object's version as it was, and the node cannot make versions.
//! So a pod with the node's own status carries its list's version behind a varying number of zeros. The mark also
//! tells, once the link is back, that the caller holds what the API server never said, and must list again.

use std::collections::BTreeMap;

use serde_json::json;

use super::Piece;
use super::encoding::Encoding;
use super::entry::{Entry, Whole};
use super::list::List;
use super::pod_status::Sightings;
use super::request::{Request, Since};

/// An error, which callers get as the API's `Status`.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// Never "not found", which would say that there is no such object.
    Miss,
    Write,
    TokenExpired,
    /// The caller must list again.
    Gone,
    /// The caller has seen a later version than the cache holds.
    TooNew,
    Busy(usize),
    /// The request may or may not have reached the API server.
    Broken(String),
    Bad(&'static str),
    /// The node cannot tell yet which endpoints are of its site.
    Unsited,
}

impl Failure {
    pub fn answer(&self) -> Answer {
        let offline = "the API server cannot be reached";
        let (code, reason, message) = match self {
            Self::Miss => (503, "ServiceUnavailable", format!("{offline}, and this caller was not given this before")),
            Self::Write => (503, "ServiceUnavailable", format!("{offline}, so nothing can be written")),
            Self::TokenExpired => {
                (401, "Unauthorized", "the token has expired, and is not of a pod that runs on this node".into())
            }
            Self::Gone => (410, "Expired", "nothing can follow from this version; list again".into()),
            Self::TooNew => (504, "Timeout", format!("{offline}, and this version is later than the one at hand")),
            Self::Busy(limit) => (429, "TooManyRequests", format!("this address has {limit} requests under way")),
            Self::Broken(why) => (503, "ServiceUnavailable", format!("the API server did not answer: {why}")),
            Self::Unsited => {
                (503, "ServiceUnavailable", "sites are on, and the node has not read the cluster's Services yet".into())
            }
            Self::Bad(why) => (400, "BadRequest", (*why).into()),
        };
        let message = format!("holdfast's node-local API: {message}");
        let mut status = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "code": code, "reason": reason, "message": message,
        });
        if *self == Self::TooNew {
            status["details"] = json!({"causes": [{"reason": "ResourceVersionTooLarge"}]});
        }
        Answer {
            status: code,
            media: Encoding::Json.media().into(),
            pieces: vec![status.to_string().as_bytes().into()],
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Answer {
    pub status: u16,
    pub media: String,
    pub pieces: Vec<Piece>,
}

impl From<&Whole> for Answer {
    fn from(whole: &Whole) -> Self {
        Self { status: whole.status, media: whole.media.clone(), pieces: vec![whole.body.clone()] }
    }
}

/// The listed pods that run here, as the node sees them, and whether the request's selector still fits each.
type Overlay = BTreeMap<String, (Piece, bool)>;

fn overlay(request: &Request, list: &List, pods: &Sightings) -> Overlay {
    let own = pods.iter().filter(|_| request.is_for_pods() && list.of.kind == "PodList");
    own.filter_map(|(name, seen)| {
        let version = format!("{}{}", "0".repeat(1 + usize::from(seen.revision % 32)), list.version);
        let pod = seen.lay_over(list.encoding, &list.items.get(name)?.1, Some(&version))?;
        Some((name.clone(), (pod.into(), request.field_terms().all(|term| seen.fits(term)))))
    })
    .collect()
}

/// The list as the caller is to see it, and its version.
fn shown(list: &List, overlay: &Overlay) -> (List, String) {
    let mut list = list.clone();
    for (name, (pod, fits)) in overlay {
        list.items.remove(name);
        list.items.extend(fits.then(|| (name.clone(), (list.version, pod.clone()))));
    }
    let version = if overlay.is_empty() { list.version_text() } else { format!("0{}", list.version) };
    (list, version)
}

/// `lists` are the caller's own that may hold the object. The latest copy is served.
pub fn get(request: &Request, own: Option<&Entry>, lists: &[&List], pods: &Sightings) -> Result<Answer, Failure> {
    let name = request.item_name();
    let listed = lists.iter().filter_map(|list| {
        let (version, bytes) = list.items.get(&name)?;
        let body = list.encoding.alone(&list.item_type(), bytes).into();
        Some((*version, Whole { status: 200, media: list.encoding.media().into(), body }))
    });
    let given = match own {
        Some(Entry::Whole(whole)) => {
            let item = Encoding::of(&whole.media).and_then(|it| it.item(it.open(&whole.body)?.1));
            Some((item.filter(|_| whole.status == 200).map_or(0, |it| it.version), whole.clone()))
        }
        _ => None,
    };
    let was_absent = given.as_ref().is_some_and(|(_, it)| it.status == 404);
    let (version, mut whole) = listed.chain(given).max_by_key(|(version, _)| *version).ok_or(Failure::Miss)?;
    let object = name.strip_suffix("/status").or(name.strip_suffix("/scale")).unwrap_or(&name);
    let has_gone = version > 0 && lists.iter().any(|it| it.version > version && !it.items.contains_key(object));
    // A 404 has no version, so nothing tells whether it came before a list's copy or after.
    if whole.status == 200 && (has_gone || was_absent) {
        return Err(Failure::Miss);
    }
    let observed = || {
        let encoding = Encoding::of(&whole.media)?;
        let name = name.strip_suffix("/status").unwrap_or(&name);
        let (of, pod) = encoding.open(&whole.body).filter(|(of, _)| request.is_for_pods() && of.kind == "Pod")?;
        Some(encoding.alone(&of, &pods.get(name)?.lay_over(encoding, pod, None)?))
    };
    if let Some(body) = observed() {
        whole.body = body.into();
    }
    Ok((&whole).into())
}

/// The whole list, whatever `limit` says: the API lets a server ignore that.
pub fn list(request: &Request, entry: &Entry, pods: &Sightings) -> Result<Answer, Failure> {
    let list = match entry {
        _ if !request.continues.is_empty() => return Err(Failure::Gone),
        Entry::Whole(_) if request.is_exact => return Err(Failure::Miss),
        Entry::Whole(whole) => return Ok(whole.into()),
        Entry::List(list) => list,
    };
    match request.since {
        Since::Version(version) | Since::Marked(version) if version > list.version => return Err(Failure::TooNew),
        Since::Version(version) if request.is_exact && version < list.changed => return Err(Failure::Gone),
        _ => {}
    }
    let (list, version) = shown(list, &overlay(request, list, pods));
    Ok(Answer { status: 200, media: list.encoding.media().into(), pieces: list.render(&version) })
}

/// A watch while offline. All that can change is the status of this node's pods.
pub struct Watch {
    told: Overlay,
}

impl Watch {
    /// Also gives its first events. They are made as they are read, so that a slow reader holds no copy of the list.
    pub fn open(
        request: &Request,
        list: &List,
        pods: &Sightings,
    ) -> Result<(Self, impl Iterator<Item = Piece> + use<>), Failure> {
        let mut watch = Self { told: Overlay::new() };
        let mut state = BTreeMap::new();
        let mut end = None;
        let encoding = list.encoding;
        let of = list.item_type();
        match request.since {
            _ if request.initial_events.unwrap_or(request.since == Since::Start) => {
                if matches!(request.since, Since::Version(version) if version > list.version) {
                    return Err(Failure::TooNew);
                }
                watch.told = overlay(request, list, pods);
                let (list, version) = shown(list, &watch.told);
                (state, end) = (list.items, request.initial_events.map(|_| encoding.initial_end(&of, &version)));
            }
            Since::Version(version) | Since::Marked(version) if version < list.changed => return Err(Failure::Gone),
            _ => {}
        }
        Ok((watch, state.into_values().map(move |(_, item)| encoding.frame("ADDED", &of, &item)).chain(end)))
    }

    /// The events that bring the caller up to what the node observes now.
    pub fn news(&mut self, request: &Request, list: &List, pods: &Sightings) -> Vec<Piece> {
        let mut events = Vec::new();
        for (name, now) in overlay(request, list, pods) {
            let before = self.told.insert(name, now.clone());
            let word = match (before.as_ref().is_none_or(|(_, fitted)| *fitted), now.1) {
                (true, true) if before.as_ref() != Some(&now) => "MODIFIED",
                (true, false) => "DELETED",
                (false, true) => "ADDED",
                _ => continue,
            };
            events.push(list.encoding.frame(word, &list.item_type(), &now.0));
        }
        events
    }
}

//! Takes other sites' addresses out of Endpoints and EndpointSlices, on their way to a caller.
//!
//! What a caller may see can change while the objects do not, and clients pass over an update with the same version. So
//! every version that goes out has some zeros before it, which count the [`View`]'s changes. A watch that resumes with
//! another count must list again, and then finds every object changed.

use std::collections::BTreeMap;

use holdfast_formats::site::Scope;
use serde_json::Value;

use super::encoding::Encoding;
use super::list::List;
use super::offline::Failure;
use super::request::{Request, Verb};
use super::{Piece, proto};
use crate::edge::zone::{ServiceName, Zone};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
const VERSION: &str = "resourceVersion";

#[derive(Debug, PartialEq)]
pub struct View {
    /// Grows with each change.
    pub generation: u64,
    /// Only of the Services that are confined.
    pub scopes: BTreeMap<ServiceName, Scope>,
}

pub fn scopes(zone: &Zone) -> BTreeMap<ServiceName, Scope> {
    let sited = zone.services().iter().filter(|(_, it)| it.siting.is_some());
    sited.map(|(name, _)| (name.clone(), zone.scope(name))).filter(|(_, it)| *it != Scope::All).collect()
}

impl View {
    fn mark(&self, version: &str) -> String {
        format!("{}{}", "0".repeat(1 + (self.generation % 32) as usize), version.trim_start_matches('0'))
    }

    /// The query as the API server is to see it.
    pub fn unmark(&self, request: &Request, query: &str) -> Result<String, Failure> {
        let resumes = request.verb == Verb::Watch && request.initial_events != Some(true);
        let mut plain = form_urlencoded::Serializer::new(String::new());
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            let number = value.trim_start_matches('0');
            match key == VERSION && !number.is_empty() {
                true if resumes && value != self.mark(number) => return Err(Failure::Gone),
                true => plain.append_pair(&key, number),
                false => plain.append_pair(&key, &value),
            };
        }
        Ok(plain.finish())
    }

    /// One page of a list.
    pub fn list(&self, encoding: Encoding, answer: &[u8]) -> Option<Vec<Piece>> {
        let (mut list, next) = List::parse(encoding, answer)?;
        let kind = list.item_type().kind;
        for (_, item) in list.items.values_mut() {
            *item = self.item(encoding, &kind, item)?.into();
        }
        Some(list.render_page(&self.mark(&list.version_text()), &next))
    }

    /// One event of a watch.
    pub fn event(&self, encoding: Encoding, frame: &[u8]) -> Option<Piece> {
        match encoding.parts(frame)? {
            (word, ..) if word == "ERROR" => Some(frame.into()),
            (word, of, item) => Some(encoding.frame(&word, &of, &self.item(encoding, &of.kind, item)?)),
        }
    }

    fn scope(&self, namespace: &str, service: &str) -> &Scope {
        self.scopes.get(&(namespace.into(), service.into())).unwrap_or(&Scope::All)
    }

    fn item(&self, encoding: Encoding, kind: &str, item: &[u8]) -> Option<Vec<u8>> {
        match encoding {
            Encoding::Json => self.json(kind == "EndpointSlice", serde_json::from_slice(item).ok()?),
            Encoding::Protobuf => self.protobuf(kind == "EndpointSlice", item),
        }
    }

    fn json(&self, is_slice: bool, mut item: Value) -> Option<Vec<u8>> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let metadata = item.get_mut("metadata").filter(|it| it.is_object())?;
        metadata[VERSION] = self.mark(&text(&metadata[VERSION])).into();
        let service = text(if is_slice { &metadata["labels"][SERVICE_LABEL] } else { &metadata["name"] });
        let scope = self.scope(&text(&metadata["namespace"]), &service);
        // Returns whether any is left.
        let sift = |holder: &mut Value, key: &str| {
            holder.get_mut(key).and_then(Value::as_array_mut).is_some_and(|all| {
                all.retain(|it| scope.has(it["nodeName"].as_str().unwrap_or_default()));
                !all.is_empty()
            })
        };
        sift(&mut item, "endpoints");
        if let Some(subsets) = item.get_mut("subsets").and_then(Value::as_array_mut) {
            subsets.retain_mut(|it| sift(it, "addresses") | sift(it, "notReadyAddresses"));
        }
        serde_json::to_vec(&item).ok()
    }

    fn protobuf(&self, is_slice: bool, item: &[u8]) -> Option<Vec<u8>> {
        // The numbers are those of the API's `generated.proto` files.
        let metadata = proto::bytes(item, 1)?;
        let is_owner =
            |it: &&proto::Field| it.number == 11 && proto::bytes(it.content, 1) == Some(SERVICE_LABEL.as_bytes());
        let service = match is_slice {
            true => proto::fields(metadata)?
                .iter()
                .find(is_owner)
                .map_or(Some(String::new()), |it| proto::text(it.content, 2))?,
            false => proto::text(metadata, 1)?,
        };
        let scope = self.scope(&proto::text(metadata, 3)?, &service);
        let mut confined = proto::nested(1, proto::with(metadata, 6, self.mark(&proto::text(metadata, 6)?))?);
        for field in proto::fields(item)? {
            match field.number {
                1 => {}
                2 if is_slice && !scope.has(&proto::text(field.content, 6)?) => {}
                2 if !is_slice => confined.extend(subset(scope, field.content)?),
                _ => confined.extend(field.whole),
            }
        }
        Some(confined)
    }
}

/// An Endpoints' subset as a field, or nothing where it is left with no address.
fn subset(scope: &Scope, whole: &[u8]) -> Option<Vec<u8>> {
    let mut kept = Vec::<u8>::new();
    let mut has_any = false;
    for field in proto::fields(whole)? {
        let is_address = matches!(field.number, 1 | 2);
        if !is_address || scope.has(&proto::text(field.content, 4)?) {
            kept.extend(field.whole);
            has_any |= is_address;
        }
    }
    Some(if has_any { proto::nested(2, kept) } else { Vec::new() })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;

    fn view(generation: u64) -> View {
        let scope = Scope::Nodes(Arc::new(["near".into()].into()));
        View { generation, scopes: [(("shop".into(), "till".into()), scope)].into() }
    }

    #[test]
    fn a_watch_resumes_only_in_the_view_that_it_listed_in() {
        for (query, expected) in [
            (
                "watch=1&resourceVersion=0070&labelSelector=a%3Db",
                Some("watch=1&resourceVersion=70&labelSelector=a%3Db"),
            ),
            ("watch=1&resourceVersion=070", None),
            ("watch=1&resourceVersion=70", None),
            ("watch=1&resourceVersion=0", Some("watch=1&resourceVersion=0")),
            (
                "watch=1&sendInitialEvents=true&resourceVersion=070",
                Some("watch=1&sendInitialEvents=true&resourceVersion=70"),
            ),
            ("resourceVersion=070", Some("resourceVersion=70")),
        ] {
            let request = Request::parse("GET", "/api/v1/endpoints", query, "");
            assert_eq!(view(1).unmark(&request, query).ok().as_deref(), expected, "{query}");
        }
    }

    #[test]
    fn a_page_keeps_its_token_and_loses_only_the_far_addresses_of_confined_services() {
        let at = |node: &str| json!({"ip": "10.0.0.1", "nodeName": node});
        let item = |name: &str, version: &str, subsets: &Value| json!({"metadata": {"namespace": "shop", "name": name, "resourceVersion": version}, "subsets": subsets});
        let page = |version: &str, items: Value| {
            let metadata = json!({"resourceVersion": version, "continue": "more"});
            json!({"kind": "EndpointsList", "apiVersion": "v1", "metadata": metadata, "items": items})
        };
        let all = json!([
            {"addresses": [at("far"), {"ip": "10.0.0.2"}], "notReadyAddresses": [at("near")]},
            {"addresses": [at("far")]},
        ]);
        let given = page("9", json!([item("bank", "5", &all), item("till", "6", &all)]));
        let shown = view(0).list(Encoding::Json, given.to_string().as_bytes()).unwrap().concat();
        let near = json!([{"addresses": [], "notReadyAddresses": [at("near")]}]);
        let expected = page("09", json!([item("bank", "05", &all), item("till", "06", &near)]));
        assert_eq!(serde_json::from_slice::<Value>(&shown).unwrap(), expected);
    }
}

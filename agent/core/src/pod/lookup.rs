//! Finding a pod by what a person types.

use holdfast_formats::{Invalid, invalid};

const MAX_SUGGESTIONS: usize = 5;
/// A namespace, a slash and a name, each as long as Kubernetes allows.
const MAX_TYPED: usize = 63 + 1 + 253;

/// A pod that may be meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
}

/// The one pod that `NAME` or `NAMESPACE/NAME` means. A static pod also answers to the name in its manifest, which
/// lacks the suffix `-NODE`. A near miss is only ever suggested, since the caller may go on to stop the pod.
pub fn find<'a>(typed: &str, namespace: Option<&str>, node: &str, known: &[Name<'a>]) -> Result<Name<'a>, Invalid> {
    if typed.len() > MAX_TYPED {
        return Err(invalid!("no pod has a name of {} bytes", typed.len()));
    }
    let is_namespace = |word| known.iter().any(|it| it.namespace == word);
    let (namespace, name) = match typed.split_once('/') {
        // As kubectl takes it.
        Some((kind @ ("pod" | "pods" | "po"), name)) if !is_namespace(kind) => (namespace, name),
        Some((own, _)) if namespace.is_some_and(|it| it != own) => {
            return Err(invalid!("{typed:?} is not in the namespace {:?}", namespace.unwrap_or_default()));
        }
        Some((own, name)) => (Some(own), name),
        None => (namespace, typed),
    };
    let mut known = known.to_vec();
    known.sort_unstable();
    known.dedup();
    for whole in [name.to_owned(), format!("{name}-{node}")] {
        // A local pod also answers to the namespace in its manifest, unless a pod of the cluster's does.
        let is_taken = |own| known.contains(&Name { namespace: own, name: &whole });
        let is_in =
            |it: &Name, own| own == it.namespace || (own == crate::local::plain(it.namespace) && !is_taken(own));
        let fits = |it: &Name| it.name == whole && namespace.is_none_or(|own| is_in(it, own));
        match known.iter().copied().filter(fits).collect::<Vec<_>>()[..] {
            [] => {}
            [one] => return Ok(one),
            ref several => return Err(invalid!("{name:?} is ambiguous; say which: {}", listed(several))),
        }
    }
    let place = namespace.map_or("on this node".into(), |it| format!("in the namespace {it:?} on this node"));
    match &suggestions(&name.to_lowercase(), &known)[..] {
        [] => Err(invalid!("there is no pod {name:?} {place}; `holdfast pods` lists them")),
        near => Err(invalid!("there is no pod {name:?} {place}; did you mean {}?", listed(near))),
    }
}

/// The nearest names. Controllers add suffixes that nobody types, so each leading run of words is compared too.
fn suggestions<'a>(typed: &str, known: &[Name<'a>]) -> Vec<Name<'a>> {
    let distance = |name: &str| {
        let stems = name.match_indices('-').map(|(end, _)| &name[..end]).chain([name]);
        let nearest = stems.map(|stem| strsim::osa_distance(typed, stem)).min();
        let is_part = typed.len() >= 2 && name.contains(typed);
        nearest.filter(|it| *it <= typed.len().div_ceil(4).min(3)).or(is_part.then_some(1))
    };
    let least = known.iter().filter_map(|it| distance(it.name)).min();
    known.iter().copied().filter(|it| least.is_some() && distance(it.name) == least).take(MAX_SUGGESTIONS).collect()
}

fn listed(names: &[Name]) -> String {
    names.iter().map(|it| format!("{}/{}", it.namespace, it.name)).collect::<Vec<_>>().join(" or ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_local_pod_answers_to_its_plain_namespace_only_where_no_other_does() {
        let [local, other] = ["shop.local", "shop"].map(|namespace| Name { namespace, name: "till" });
        assert_eq!(find("shop/till", None, "box", &[local]), Ok(local));
        assert_eq!(find("shop/till", None, "box", &[local, other]), Ok(other));
        assert_eq!(find("shop.local/till", None, "box", &[local, other]), Ok(local));
        assert!(find("till", None, "box", &[local, other]).is_err());
    }

    #[test]
    fn a_name_is_enough_where_it_is_unambiguous_and_a_miss_gets_suggestions() {
        let all = ["shop/till", "shop/till", "shop/db", "lab/db", "shop/scale-7d9f8-x2k4q", "kube-system/proxy-box"];
        let known = all.map(|it| it.split_once('/').map(|(namespace, name)| Name { namespace, name }).unwrap());
        let long = "x".repeat(400);
        for (typed, namespace, expected) in [
            ("till", None, Ok("shop/till")),
            ("pod/till", None, Ok("shop/till")),
            ("lab/db", None, Ok("lab/db")),
            ("db", Some("lab"), Ok("lab/db")),
            ("proxy", None, Ok("kube-system/proxy-box")),
            ("db", None, Err("say which: lab/db or shop/db")),
            ("lab/db", Some("shop"), Err("is not in the namespace \"shop\"")),
            ("tlil", None, Err("did you mean shop/till?")),
            ("TILL", None, Err("did you mean shop/till?")),
            ("lab/till", None, Err("in the namespace \"lab\" on this node; did you mean shop/till?")),
            ("scale", None, Err("did you mean shop/scale-7d9f8-x2k4q?")),
            ("scael", None, Err("did you mean shop/scale-7d9f8-x2k4q?")),
            ("x2k4q", None, Err("did you mean shop/scale-7d9f8-x2k4q?")),
            ("printer", None, Err("`holdfast pods` lists them")),
            ("", None, Err("`holdfast pods` lists them")),
            (&long, None, Err("400 bytes")),
        ] {
            match (find(typed, namespace, "box", &known), expected) {
                (Ok(found), Ok(title)) => assert_eq!(listed(&[found]), title),
                (Err(why), Err(part)) => assert!(why.to_string().contains(part), "{typed}: {why}"),
                (outcome, _) => panic!("{typed}: {outcome:?}"),
            }
        }
    }
}

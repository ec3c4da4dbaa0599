//! Where a pod may run. The scheduler has judged this already, but labels change and pods can bypass it.

use super::{Strings, api_struct};

api_struct! {
    pub struct Affinity { pub node_affinity: NodeAffinity }

    pub struct NodeAffinity {
        #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
        pub required: Option<NodeSelector>,
    }

    pub struct NodeSelector { pub node_selector_terms: Vec<Term> }

    pub struct Term { pub match_expressions: Vec<Requirement>, pub match_fields: Vec<Requirement> }

    #[derive(serde::Serialize)]
    pub struct LabelSelector { pub match_labels: Strings, pub match_expressions: Vec<Requirement> }

    #[derive(serde::Serialize)]
    pub struct Requirement { pub key: String, pub operator: String, pub values: Vec<String> }

    pub struct Toleration {
        pub key: String,
        pub operator: String,
        pub value: String,
        pub effect: String,
        pub toleration_seconds: Option<i64>,
    }

    pub struct NodeTaint { pub key: String, pub value: String, pub effect: String }
}

impl NodeSelector {
    /// One term must hold in full. An empty one matches nothing.
    pub fn matches(&self, name: &str, labels: &Strings) -> bool {
        self.node_selector_terms.iter().any(|term| {
            let by_label = term.match_expressions.iter().map(|it| it.holds(labels.get(&it.key).map(String::as_str)));
            let by_field = term.match_fields.iter().map(|it| it.holds((it.key == "metadata.name").then_some(name)));
            by_label.chain(by_field).reduce(|all, one| all && one).unwrap_or(false)
        })
    }
}

impl LabelSelector {
    /// As the API server takes it in a query. `None` where it has an operator that is not known.
    pub fn query(&self) -> Option<String> {
        let term = |Requirement { key, operator, values }: &Requirement| match operator.as_str() {
            "In" | "NotIn" => Some(format!("{key} {} ({})", operator.to_lowercase(), values.join(","))),
            "Exists" => Some(key.clone()),
            "DoesNotExist" => Some(format!("!{key}")),
            _ => None,
        };
        let equal = self.match_labels.iter().map(|(key, value)| Some(format!("{key}={value}")));
        Some(equal.chain(self.match_expressions.iter().map(term)).collect::<Option<Vec<_>>>()?.join(","))
    }

    pub fn matches(&self, labels: &Strings) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|it| it.holds(labels.get(&it.key).map(String::as_str)))
    }
}

impl Requirement {
    pub fn holds(&self, value: Option<&str>) -> bool {
        let listed = value.is_some_and(|value| self.values.iter().any(|it| it == value));
        let numbers = || Some((value?.parse::<i64>().ok()?, self.values.first()?.parse::<i64>().ok()?));
        match self.operator.as_str() {
            "In" => listed,
            "NotIn" => !listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
            "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
            _ => false,
        }
    }
}

impl Toleration {
    pub fn tolerates(&self, taint: &NodeTaint) -> bool {
        (self.effect.is_empty() || self.effect == taint.effect)
            && (self.key.is_empty() || self.key == taint.key)
            && (self.operator == "Exists" || self.value == taint.value)
    }
}

//! Objects as a newer API server might send them. The tests of every program that reads one use these.

use serde_json::{Value, json};

/// Fields whose keys are the user's own.
const MAPS: [&str; 11] = [
    "annotations",
    "capacity",
    "data",
    "labels",
    "limits",
    "matchLabels",
    "parameters",
    "requests",
    "selector",
    "stringData",
    "volumeAttributes",
];

/// Every place in a value, by its path and its JSON pointer.
fn places(value: &Value, path: &str, pointer: &str) -> Vec<(String, String)> {
    let mut all = vec![(path.to_owned(), pointer.to_owned())];
    for (name, it) in value.as_object().into_iter().flatten().filter(|it| !MAPS.contains(&it.0.as_str())) {
        all.extend(places(it, format!("{path}.{name}").trim_start_matches('.'), &format!("{pointer}/{name}")));
    }
    for (index, it) in value.as_array().into_iter().flatten().enumerate() {
        all.extend(places(it, &format!("{path}[{index}]"), &format!("{pointer}/{index}")));
    }
    all
}

fn add(object: &mut Value, pointer: &str, novel: Value) -> Option<()> {
    object.pointer_mut(pointer)?.as_object_mut()?.insert("novel".into(), novel);
    Some(())
}

/// Copies of an object, each with the path of one more field.
pub fn novel_fields(object: &Value) -> Vec<(String, Value)> {
    let mut all = Vec::new();
    for (path, pointer) in places(object, "", "") {
        for novel in [json!("Default"), json!({"deep": [1]})] {
            let mut copy = object.clone();
            let path = format!("{path}.novel").trim_start_matches('.').into();
            all.extend(add(&mut copy, &pointer, novel).map(|()| (path, copy)));
        }
    }
    all
}

/// The same, each with a new value in one of its enums. Those are the texts that begin with a capital.
pub fn novel_values(object: &Value) -> Vec<(String, Value)> {
    let is_enum = |it: &Value| it.as_str().is_some_and(|it| it.starts_with(char::is_uppercase));
    let with_novel = |(path, pointer): (String, String)| {
        let mut copy = object.clone();
        *copy.pointer_mut(&pointer).filter(|it| is_enum(it))? = "Novel".into();
        Some((path, copy))
    };
    places(object, "", "").into_iter().filter_map(with_novel).collect()
}

/// With one more field at every level.
pub fn novel_throughout(mut object: Value) -> Value {
    for (_, pointer) in places(&object, "", "") {
        add(&mut object, &pointer, json!({"deep": [1]}));
    }
    object
}

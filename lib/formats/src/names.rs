//! The shapes of name that are safe in a path or on a line of a file.

fn is_part(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    !text.is_empty() && !text.starts_with('-') && !text.ends_with('-') && text.bytes().all(allowed)
}

/// An RFC 1123 label, as Kubernetes has it.
pub fn is_label(text: &str) -> bool {
    text.len() <= 63 && is_part(text)
}

/// An RFC 1123 subdomain, as Kubernetes has it.
pub fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_part)
}

/// The value of a label or a taint, which may be empty.
pub fn is_label_value(text: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_alphanumeric();
    text.len() <= 63
        && text.chars().all(|it| is_plain(it) || "-_.".contains(it))
        && (text.is_empty() || text.starts_with(is_plain) && text.ends_with(is_plain))
}

/// The key of a label, an annotation or a taint.
pub fn is_label_key(text: &str) -> bool {
    let (has_good_prefix, name) = text.split_once('/').map_or((true, text), |(it, name)| (is_subdomain(it), name));
    has_good_prefix && !name.is_empty() && is_label_value(name)
}

/// A pod's UID, which names its folder.
pub fn is_uid(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// Text with no space or control character in it.
pub fn is_word(text: &str) -> bool {
    !text.is_empty() && !text.chars().any(|it| it.is_whitespace() || it.is_control())
}

/// A path that stays below the folder it is joined to, symbolic links aside.
pub fn is_inside(path: &str) -> bool {
    !path.starts_with('/') && !path.contains('\0') && !path.split('/').any(|part| part == "..")
}

/// A resource that the cluster or a device plugin defines, such as `example.com/sensor`.
pub fn is_extended_resource(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/")
}

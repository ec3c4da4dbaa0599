//! Paths in the one form that is matched, and when another form may be passed on.

use std::borrow::Cow;

/// Escapes of plain characters are undone, slashes are merged, and dot segments are resolved. `None` for a path that
/// is not absolute, has a bad escape, or hides a dot segment that some servers would find.
pub fn normal(path: &str) -> Option<Cow<'_, str>> {
    let rest = path.strip_prefix('/')?;
    let is_plain = |it: u8| it.is_ascii_graphic() && !matches!(it, b'%' | b'\\' | b'?' | b'#');
    if path.bytes().all(is_plain) && !path.contains("//") && !path.contains("/.") {
        return Some(path.into());
    }
    let mut text = String::new();
    let mut bytes = rest.bytes();
    while let Some(byte) = bytes.next() {
        let mut digit = || char::from(bytes.next()?).to_digit(16);
        match if byte == b'%' { (digit()? * 16 + digit()?) as u8 } else { byte } {
            0 => return None,
            it if it.is_ascii_alphanumeric() || b"-._~".contains(&it) || is_plain(byte) => text.push(it.into()),
            it => text += &format!("%{it:02X}"),
        }
    }
    let mut kept = Vec::new();
    for segment in text.split('/') {
        let mut pieces = segment.split("%2F").flat_map(|it| it.split("%5C")).filter_map(|it| it.split(';').next());
        match segment {
            "" | "." => {}
            ".." => _ = kept.pop(),
            _ if pieces.any(|it| it == "..") => return None,
            _ => kept.push(segment),
        }
    }
    kept.extend(text.rsplit('/').next().filter(|it| matches!(*it, "" | "." | "..")).map(|_| ""));
    Some(format!("/{}", kept.join("/")).into())
}

fn has_dot_segment(path: &str) -> bool {
    path.split('/').any(|it| matches!(&*it.to_ascii_lowercase().replace("%2e", "."), "." | ".."))
}

/// Whether a path that is not normal may go on as it was sent: each way in which a backend may read it has to lead to the
/// route of its normal form.
pub fn is_unambiguous(sent: &str, has_the_route: impl Fn(&str) -> bool) -> bool {
    // A parser of URLs takes what follows two slashes for a host.
    let after_a_host =
        sent.strip_prefix("//").map(|it| it.trim_start_matches('/')).map(|it| it.find('/').map_or("/", |at| &it[at..]));
    !sent.contains('\\')
        && !has_dot_segment(sent)
        && has_the_route(sent)
        && after_a_host.is_none_or(|it| has_the_route(it) && normal(it).is_some_and(|it| has_the_route(&it)))
}

/// By whole segments.
pub fn is_under(path: &str, prefix: &str) -> bool {
    path.strip_prefix(prefix).is_some_and(|rest| prefix.ends_with('/') || rest.is_empty() || rest.starts_with('/'))
}

/// `None` where the joint would make a dot segment.
pub fn rewritten(path: &str, prefix: &str, replacement: &str) -> Option<String> {
    let rest = path.strip_prefix(prefix)?;
    let whole = match replacement.ends_with('/') {
        true => format!("{replacement}{}", rest.trim_start_matches('/')),
        false if prefix.ends_with('/') && !rest.is_empty() => format!("{replacement}/{rest}"),
        false => format!("{replacement}{rest}"),
    };
    (normal(&whole).is_some() && !has_dot_segment(&whole)).then_some(whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_has_one_form() {
        for (path, expected) in [
            ("/shop/cart", "/shop/cart"),
            ("//shop///cart/", "/shop/cart/"),
            ("/shop/../admin", "/admin"),
            ("/shop/%2e%2E/admin/.", "/admin/"),
            ("/../..", "/"),
            ("/%73hop/a%2fb%20c", "/shop/a%2Fb%20c"),
            ("/.well-known/a..b", "/.well-known/a..b"),
            ("/café\\%252e", "/caf%C3%A9%5C%252e"),
        ] {
            assert_eq!((normal(path).unwrap(), normal(expected).unwrap()), (expected.into(), expected.into()));
        }
        for bad in ["", "*", "shop", "/%", "/%zz", "/a%00", "/shop/..%2fadmin", "/shop/..\\admin", "/shop/..;/admin"] {
            assert_eq!(normal(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_path_goes_on_as_sent_unless_a_backend_could_read_it_as_another_routes() {
        let goes_on = |sent: &str| {
            let is_admins = |path: &str| is_under(path, "/a/admin");
            is_unambiguous(sent, |it| is_admins(it) == is_admins(&normal(sent).unwrap()))
        };
        for sent in ["/a//b", "//a", "/a/admin//b", "/%7Eclerk/a%2fb", "/fetch/https://a.example//b"] {
            assert!(goes_on(sent), "{sent}");
        }
        for sent in ["/a//admin", "/a/%61dmin", "//x/a/admin", "///x/a//admin", "/a/./b", "/a/%2E%2e/b", "/a\\admin"] {
            assert!(!goes_on(sent), "{sent}");
        }
    }

    #[test]
    fn a_rewrite_keeps_one_slash_and_cannot_climb() {
        for (path, prefix, replacement, expected) in [
            ("/shop/cart", "/shop", "/", Some("/cart")),
            ("/shop", "/shop", "/", Some("/")),
            ("/shop/cart", "/shop", "/v2", Some("/v2/cart")),
            ("/cart", "/", "/v2", Some("/v2/cart")),
            ("/shop/a//b", "/shop", "/v2", Some("/v2/a//b")),
            ("/shop%2e%2e/secret", "/shop", "/public/", None),
            ("/shop../secret", "/shop", "/public/", None),
        ] {
            assert_eq!(rewritten(path, prefix, replacement).as_deref(), expected);
        }
    }
}

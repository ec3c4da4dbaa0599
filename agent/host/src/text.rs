//! Text from outside, made harmless for a terminal and for the log.

/// Whether a terminal may act on this character, or reorder or hide text because of it.
pub fn is_active(it: char) -> bool {
    it.is_control()
        || matches!(it, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}')
}

/// Makes outside text one line that a terminal only shows: ESC becomes `\u{1b}`, and a line break `\n`.
pub fn safe(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for it in text.chars() {
        if is_active(it) { shown.extend(it.escape_default()) } else { shown.push(it) }
    }
    shown
}

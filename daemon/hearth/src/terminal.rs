//! Text for a terminal or a log. A model's words and a file's name must not be able to act as commands there.

/// `text` on one line, with every control character spelled out.
pub fn line(text: &str) -> String {
    escape(text, &[])
}

/// `text` with every control character but line feeds and tabs spelled out. JSON keeps its meaning.
pub fn lines(text: &str) -> String {
    escape(text, &['\n', '\t'])
}

fn escape(text: &str, kept: &[char]) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        // Besides C0 and C1, the overrides that reorder what is shown.
        let acts = c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match c {
            _ if !acts || kept.contains(&c) => safe.push(c),
            '\n' | '\r' | '\t' => safe.extend(c.escape_default()),
            _ => safe += &format!("\\u{:04x}", u32::from(c)),
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_spelled_out_and_text_is_kept() {
        assert_eq!(lines("é\t你\n\x1b]0;x\x07\r\u{9b}2J\u{202e}"), "é\t你\n\\u001b]0;x\\u0007\\r\\u009b2J\\u202e");
        assert_eq!(line("a\nb"), "a\\nb");
    }
}

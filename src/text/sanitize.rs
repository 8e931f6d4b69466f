//! The one place that makes hostile text safe for a terminal, a CI log or a commit message.

use std::sync::LazyLock;

use regex::Regex;

/// Makes text of several lines safe for a terminal or a CI log. Tabs and line ends stay.
pub fn sanitize(text: &str) -> String {
    let lines = text.split('\n').map(|line| sanitize_line(line.strip_suffix('\r').unwrap_or(line)));
    lines.collect::<Vec<_>>().join("\n")
}

/// Makes one line safe for a terminal or a CI log: escapes control and invisible characters, and
/// breaks up the commands of CI runners.
pub fn sanitize_line(text: &str) -> String {
    // GitHub acts on `::name::` at the start of a line. Its older form and those of Azure and
    // TeamCity work anywhere.
    static COMMAND: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^(\s*:)(:)|(##)((?:vso|teamcity)?\[)").expect("valid"));
    let safe = escape_invisible(text);
    if safe.contains("::") || safe.contains("##") {
        return COMMAND.replace_all(&safe, "$1$3 $2$4").into_owned();
    }
    safe
}

/// Shows control and invisible characters as escapes. Enough for a line that no CI runner reads.
pub fn escape_invisible(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if (c.is_control() && c != '\t') || is_invisible(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Makes text safe for a commit message. It also breaks up mentions, issue references and orders to
/// skip CI, which a forge would act on.
pub fn sanitize_for_forge(text: &str) -> String {
    static TRIGGER: LazyLock<Regex> = LazyLock::new(|| {
        let orders = r"(?i:skip[ _-](?:ci|actions)|(?:ci|actions)[ _-]skip|no[ _-]ci)\]";
        Regex::new(&format!(r"(\B@)(\w)|(#|(?i:\bGH-)|/issues/)(\d)|(\[)({orders})"))
            .expect("valid")
    });
    TRIGGER.replace_all(&sanitize(text), "$1$3$5 $2$4$6").into_owned()
}

/// Escapes JSON so that it is safe for a terminal or a CI log, and still means the same.
pub fn sanitize_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if (c.is_control() && c != '\n') || is_invisible(c) || (c == '#' && safe.ends_with('#')) {
            safe.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Whether a character takes no room but reorders or hides text. Joiners and the emoji selectors do
/// not count, since ordinary writing needs those.
pub fn is_invisible(c: char) -> bool {
    matches!(c,
        '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}' | '\u{1160}' | '\u{180e}' | '\u{200b}'
        | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{3164}'
        | '\u{fe00}'..='\u{fe0d}' | '\u{feff}' | '\u{ffa0}' | '\u{fff9}'..='\u{fffb}'
        | '\u{e0000}'..='\u{e0fff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_controls_and_bidi_overrides_become_visible() {
        assert_eq!(sanitize_line("\x1b]52;c;eA==\x07"), r"\u{1b}]52;c;eA==\u{7}");
        assert_eq!(sanitize_line("a\rb\u{9b}2J\u{202e}\n"), r"a\rb\u{9b}2J\u{202e}\n");
    }

    #[test]
    fn ci_commands_are_broken() {
        assert_eq!(sanitize("ok\n  ::set-output name=a::b"), "ok\n  : :set-output name=a::b");
        assert_eq!(sanitize("x ##[error]y ###vso[task]"), "x ## [error]y ### vso[task]");
    }

    #[test]
    fn a_forge_finds_nothing_to_act_on() {
        assert_eq!(
            sanitize_for_forge("Fixes #12 @bob a@b.test [Skip CI]"),
            "Fixes # 12 @ bob a@b.test [ Skip CI]"
        );
    }

    #[test]
    fn sanitized_json_reads_back_the_same() {
        let text = "###[error]\u{9b}\u{e0041}";
        let json = sanitize_json(&serde_json::to_string(text).unwrap());
        assert!(json.is_ascii() && !json.contains("##"), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }

    #[test]
    fn ordinary_text_is_unchanged() {
        let text = "## Größe\n\tstd::fs::read 日本語 👩‍💻\n";
        assert_eq!(sanitize(text), text);
    }
}

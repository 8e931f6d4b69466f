//! Reads the checkboxes of a Markdown plan.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;

use super::Item;
use crate::text;

const BULLET: &str = r"(?:[-*+>•|]|#+|[0-9]+(?:\.[0-9]+)*[.)]?|[a-zA-Z][.)]|[ivx]+[.)])\s*";
const TICKS: &str = "x ✓ ✔ ✅ ☑ done complete completed";

/// The plan's items. A box that is missed ends a run early, so whatever looks like one in a list, a
/// heading or a table counts. Any mark but a tick leaves it open.
pub fn items(markdown: &str) -> Vec<Item> {
    static DEFINITION: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\[([^\]]+)\]:"));
    let lines: Vec<&str> = text::listed_lines(markdown).filter(|line| line.contains('[')).collect();
    let definitions = lines.iter().filter_map(|line| DEFINITION.captures(line));
    let links: HashSet<String> = definitions.map(|found| found[1].to_lowercase()).collect();
    lines.iter().filter_map(|line| leading_box(line, &links).or_else(|| later_box(line))).collect()
}

/// A box right after the bullet, as in `- [x] Parse`. `links` are the names of reference links.
fn leading_box(line: &str, links: &HashSet<String>) -> Option<Item> {
    static LEADING: LazyLock<Regex> = LazyLock::new(|| {
        pattern(&format!(r"^(?<bullets>(?:{BULLET})*)\[(?<mark>[^\[\]]*)\](?<rest>.*)"))
    });
    static WORDS: LazyLock<Regex> = LazyLock::new(|| pattern(r"^(?:[^!@^.\d]|\d+%){1,24}$"));
    let found = LEADING.captures(line)?;
    let bullets = found["bullets"].trim();
    let mark = found["mark"].trim();
    let rest = &found["rest"];
    let is_link = rest.starts_with('(')
        || rest.starts_with('[') && !rest.starts_with("[P]")
        || rest.starts_with(':') && bullets.is_empty();
    let is_box = if is_symbol(mark) {
        !is_link || !mark.contains(char::is_alphabetic) && !is_tick(mark)
    } else {
        // Outside a list, words in brackets are as often a title, such as `## [Unreleased]`.
        let is_listed = !bullets.trim_matches(['#', '>', ' ']).is_empty();
        let is_status = is_listed || mark == mark.to_uppercase() || is_tick(mark);
        is_status && WORDS.is_match(mark) && !is_link && !links.contains(&mark.to_lowercase())
    };
    is_box.then(|| Item::new(&rest.replace("**", ""), is_tick(mark)))
}

/// A box after a label, in a table's cell or at the end of an item, as in `- Task 2: [ ] Parse`.
fn later_box(line: &str) -> Option<Item> {
    static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        let label = r"(?:[:|–—]|\s-|\*\*)\s*";
        let mark = r"\[(?<mark>[^\[\]]{1,3})\]";
        [
            format!(r"^{BULLET}.*?{label}{mark}(?:$|[\s|])"),
            format!(r"^{BULLET}.*\s{mark}\s*(?:$|\||[-–—]\s)"),
            r"`[^`]*`".into(),
        ]
        .map(|text| pattern(&text))
    });
    static BOX: LazyLock<Regex> = LazyLock::new(|| pattern(r"\[[^\]]*\]"));
    let [after_label, at_end, code] = &*PATTERNS;
    let prose = code.replace_all(line, "");
    let marks = [after_label, at_end].into_iter().filter_map(|form| form.captures(&prose));
    let mut marks = marks.map(|found| found["mark"].trim().to_owned());
    // Here a letter is more likely a tag, and dots a gap in a quotation.
    let mark = marks.find(|mark| {
        is_tick(mark) || !mark.contains(|c: char| c.is_alphanumeric() || ".…".contains(c))
    })?;
    let name = BOX.replace_all(line, "").replace("**", "").replace('|', " ");
    Some(Item::new(name.trim_start_matches(['-', '*', '+', '#', ' ']), is_tick(&mark)))
}

/// Whether a mark is blank, one letter, or has neither letters nor digits.
fn is_symbol(mark: &str) -> bool {
    let is_letter = mark.chars().count() == 1 && mark.starts_with(char::is_alphabetic);
    is_letter || !mark.contains(char::is_alphanumeric)
}

fn is_tick(mark: &str) -> bool {
    // The selector only asks for the emoji form of the sign before it.
    text::is_among(TICKS, mark.to_lowercase().trim_end_matches('\u{fe0f}'))
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("valid")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(markdown: &str) -> String {
        let show = |item: Item| format!("{}{}", if item.is_done { "+" } else { "-" }, item.name);
        items(markdown).into_iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn boxes_are_found_as_people_write_them() {
        let plan = "# Plan\r\n- [ ] a\r\n* [X] b\n1. [x] **c**\n   2) [ ] d\n\t\t+ [~] e\n\n## Later\n\n      - [] f\n> - [ ] g\n### [x] h\n-[ ]i\n";
        assert_eq!(read(plan), "-a +b +c -d -e -f -g +h -i");
    }

    #[test]
    fn no_odd_way_to_write_an_open_box_is_missed() {
        for line in [
            "| login | [ ] |",
            "a. [ ] b",
            "1.1 [ ] b",
            "- Task 2: [ ] b",
            "### Phase 2 [ ]",
            "- [ ][P] b",
            "- [ ](P1) b",
            "- [o] b",
            "- [WIP] b",
            "```sh\n- [ ] b",
            "<!--\n- [ ] b",
        ] {
            assert!(matches!(&items(line)[..], [Item { is_done: false, .. }]), "{line}");
        }
        assert_eq!(read("| login | [x] |\n- Return `[ ]` or a[0] for [1]"), "+login");
    }

    #[test]
    fn any_mark_but_a_tick_leaves_a_box_open() {
        let plan = "- [x] a\n- [🔄] b\n- [❌] c\n- [PARTIAL] d\n- [needs review] e\n- [⚠️] f\n\
                    - [50%] g\n| h | [🔄] |\n### [BLOCKED] i\n- [✅] j\n- [✔️] k\n- [Done] l\n";
        assert_eq!(read(plan), "+a -b -c -d -e -f -g -h -i +j +k +l");
    }

    #[test]
    fn other_brackets_are_no_boxes() {
        for text in [
            "- [2027-01-04] Began",
            "- [Jan 4] Began",
            "- [1] A source",
            "- [the guide](docs/guide.md) has more",
            "- [guide][1] has more",
            "- [guide] has more\n\n[Guide]: https://a.test",
            "- [[Other page]]",
            "- [docs/guide.md] has more",
            "## [Unreleased]",
            "> [!NOTE]",
            "- Mark an open item with [ ] and a finished one with [x] as you go",
            "- It said: [...] and so on",
        ] {
            assert_eq!(read(text), "", "{text}");
        }
    }

    #[test]
    fn examples_comments_and_links_are_no_items() {
        let plan = "```\n- [ ] no\n```\n- ```md\n  - [ ] no\n  ```\n- [ ] a\n<!--\n- [ ] no\n-->\n- [x](https://a.test)\n\
                    \n[x]: https://a.test\nSee - [ ] no\n~~~\n- [ ] no\n~~~\n- [x] b <!-- why -->\n";
        assert_eq!(read(plan), "-a +b <!-- why -->");
    }
}

//! The items of a Markdown plan and of a `prd.json`.

use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::Item;
use crate::text;

/// A box that is missed ends a run early, so whatever looks like one in a list, a heading or a
/// table counts. Any mark but a tick leaves it open.
pub fn plan(markdown: &str) -> Vec<Item> {
    static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        let bullet = r"(?:[-*+>•|]|#+|[0-9]+(?:\.[0-9]+)*[.)]?|[a-zA-Z][.)]|[ivx]+[.)])\s*";
        let mark = r"[-~/>?!.o*_+=<]|(?i:wip|todo|blocked|in progress)";
        [
            // A link can be called `x`, and has its target next.
            format!(r"^(?:{bullet})*(?:\[\s*(?:{mark})?\s*\]|\[\s*(?<tick>[xX✓✔])\s*\](?:$|[^(\[:]|\[P\]))"),
            format!(r"^{bullet}.*?[\s|]\[(?: |(?<tick>[xX]))\](?:$|[\s|])"),
            r"`[^`]*`".into(),
        ]
        .map(|pattern| Regex::new(&pattern).expect("valid"))
    });
    static BOX: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\[[^\]]*\]").expect("valid"));
    let [leading, later, code] = &*PATTERNS;
    let item = |line: &str| {
        if let Some(found) = leading.captures(line) {
            return Some(Item::new(
                &line.split_once(']')?.1.replace("**", ""),
                found.name("tick").is_some(),
            ));
        }
        let is_done = later.captures(&code.replace_all(line, ""))?.name("tick").is_some();
        let name = BOX.replace_all(line, "").replace("**", "").replace('|', " ");
        Some(Item::new(name.trim_start_matches(['-', '*', '+', '#', ' ']), is_done))
    };
    text::listed_lines(markdown).filter(|line| line.contains('[')).filter_map(item).collect()
}

pub fn prd(json: &str) -> Result<Vec<Item>, serde_json::Error> {
    #[derive(Deserialize)]
    struct Document {
        #[serde(rename = "userStories")]
        stories: Vec<Story>,
    }
    #[derive(Deserialize)]
    struct Story {
        #[serde(default)]
        id: Value,
        #[serde(default)]
        title: String,
        #[serde(default)]
        passes: bool,
    }
    let item = |Story { id, title, passes }| match id {
        Value::Null => Item::new(&title, passes),
        id => {
            let id = id.as_str().map_or(id.to_string(), str::to_owned);
            Item { id: Some(id.clone()), ..Item::new(&format!("{id} {title}"), passes) }
        }
    };
    Ok(serde_json::from_str::<Document>(json)?.stories.into_iter().map(item).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(markdown: &str) -> String {
        let show = |item: Item| format!("{}{}", if item.is_done { "+" } else { "-" }, item.name);
        plan(markdown).into_iter().map(show).collect::<Vec<_>>().join(" ")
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
            assert!(matches!(&plan(line)[..], [Item { is_done: false, .. }]), "{line}");
        }
        assert_eq!(read("| login | [x] |\n- Return `[ ]` or a[0] for [1]"), "+login");
    }

    #[test]
    fn examples_comments_and_links_are_no_items() {
        let plan = "```\n- [ ] no\n```\n- ```md\n  - [ ] no\n  ```\n- [ ] a\n<!--\n- [ ] no\n-->\n- [x](https://a.test)\n\
                    \n[x]: https://a.test\nSee - [ ] no\n~~~\n- [ ] no\n~~~\n- [x] b <!-- why -->\n";
        assert_eq!(read(plan), "-a +b <!-- why -->");
    }

    #[test]
    fn a_story_passes_only_by_a_real_true() {
        let stories =
            prd(r#"{"userStories": [{"id": 1, "title": "a", "passes": true}, {"title": "b"}]}"#)
                .unwrap();
        assert_eq!(
            stories.iter().map(|story| (&*story.name, story.is_done)).collect::<Vec<_>>(),
            [("1 a", true), ("b", false)]
        );
        assert!(prd(r#"{"userStories": [{"passes": "false"}]}"#).is_err());
    }
}

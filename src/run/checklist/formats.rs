//! The items of a Markdown plan and of a `prd.json`.

use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::Item;
use crate::text;

/// Any mark but `x` leaves a box open, so `[~]` for "under way" cannot end a run.
pub fn plan(markdown: &str) -> Vec<Item> {
    static BOX: LazyLock<Regex> = LazyLock::new(|| {
        let bullets = r"(?:(?:[-*+>•]|#+|[0-9]+(?:\.[0-9]+)*[.)])\s*)*";
        Regex::new(&format!(r"^{bullets}\[\s*([xX✓✔]|[-~/>?!.]|)\s*\](?:$|([^(\[:].*))"))
            .expect("valid")
    });
    let item = |line| {
        let found = BOX.captures(line)?;
        let name = found.get(2).map_or("", |name| name.as_str());
        Some(Item::new(&name.replace("**", ""), found[1].starts_with(['x', 'X', '✓', '✔'])))
    };
    text::prose_lines(markdown).flatten().filter_map(item).collect()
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

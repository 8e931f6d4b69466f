//! Reads the stories of a `prd.json`.

use serde::Deserialize;
use serde_json::Value;

use super::Item;

pub fn items(json: &str) -> Result<Vec<Item>, serde_json::Error> {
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

    #[test]
    fn a_story_passes_only_by_a_real_true() {
        let stories =
            items(r#"{"userStories": [{"id": 1, "title": "a", "passes": true}, {"title": "b"}]}"#)
                .unwrap();
        assert_eq!(
            stories.iter().map(|story| (&*story.name, story.is_done)).collect::<Vec<_>>(),
            [("1 a", true), ("b", false)]
        );
        assert!(items(r#"{"userStories": [{"passes": "false"}]}"#).is_err());
    }
}

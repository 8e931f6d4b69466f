//! Removes the parts of an issue's Markdown that GitHub does not show. Whoever labelled the issue
//! did not see them, so the agent must not either.

use std::sync::LazyLock;

use pulldown_cmark::{Event, Parser, Tag};
use regex::Regex;

/// Removes HTML comments, and link definitions that no link uses.
pub fn visible_text(markdown: &str) -> String {
    static COMMENT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?s)<!--.*?(-->|\z)").expect("valid"));
    let mut text = String::new();
    let mut done = 0;
    for (event, range) in Parser::new(markdown).into_offset_iter() {
        if matches!(event, Event::Start(Tag::HtmlBlock) | Event::InlineHtml(_))
            && range.start >= done
        {
            text += &markdown[done..range.start];
            text += &COMMENT.replace_all(&markdown[range.clone()], "");
            done = range.end;
        }
    }
    without_unused_definitions(&(text + &markdown[done..]))
}

/// Removes all link definitions, and appends the targets of those in use. A definition leaves no
/// trace in the parser's events, so it is whatever lies between them.
fn without_unused_definitions(markdown: &str) -> String {
    let mut is_shown = vec![false; markdown.len()];
    let mut targets = Vec::new();
    for (event, range) in Parser::new(markdown).into_offset_iter() {
        match event {
            Event::Start(Tag::Link { dest_url, id, .. }) if !id.is_empty() => {
                targets.push(format!("\n[{id}]: {dest_url}"))
            }
            Event::Start(Tag::List(_) | Tag::Item | Tag::BlockQuote(_)) | Event::End(_) => {}
            _ => is_shown[range].fill(true),
        }
    }
    let mut end = 0;
    let is_kept = |line: &&str| {
        end += line.len();
        is_shown[end - line.len()..end].contains(&true) || !line.contains(char::is_alphanumeric)
    };
    markdown.split_inclusive('\n').filter(is_kept).collect::<String>() + &targets.concat()
}

#[cfg(test)]
mod tests {
    #[test]
    fn hidden_comments_go_and_those_in_code_stay() {
        let text = "Fix <!-- a --> it.\n\n<!-- b\n\nc -->\n`<!-- d -->` <b>e</b>";
        assert_eq!(super::visible_text(text), "Fix  it.\n\n\n`<!-- d -->` <b>e</b>");
        let text = "- See [it][a].\n\n[a]: http://a.test 'x'\n[//]: # (b)\n\n> [//]: # (c\n> d)\n";
        assert_eq!(super::visible_text(text), "- See [it][a].\n\n\n\n[a]: http://a.test");
    }
}

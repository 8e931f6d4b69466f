//! Finds the lines of Markdown that are outside fenced code blocks and comments.

use std::ops::Range;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

/// Each line, trimmed, or `None` for a line of a fenced code block or of a comment.
pub fn prose_lines(markdown: &str) -> impl Iterator<Item = Option<&str>> {
    lines_outside(markdown, |_| true)
}

/// The trimmed lines outside fenced code blocks and comments. A fence or a comment that is never
/// closed hides nothing.
pub fn listed_lines(markdown: &str) -> impl Iterator<Item = &str> {
    let is_closed = |block: &str| {
        let (first, rest) = block.trim().split_once('\n').unwrap_or((block, ""));
        if first.trim_start().starts_with("<!--") {
            block.contains("-->")
        } else {
            rest.ends_with("```") || rest.ends_with("~~~")
        }
    };
    lines_outside(markdown, is_closed).flatten()
}

/// Each line, trimmed, or `None` if it is in a code block or comment for whose text `hides` is
/// true.
fn lines_outside(markdown: &str, hides: fn(&str) -> bool) -> impl Iterator<Item = Option<&str>> {
    let is_comment =
        |range: &Range<usize>| markdown[range.clone()].trim_start().starts_with("<!--");
    let block_range = move |(event, range)| match event {
        Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(_))) => Some(range),
        Event::Start(Tag::HtmlBlock) if is_comment(&range) => Some(range),
        _ => None,
    };
    let blocks = Parser::new(markdown).into_offset_iter().filter_map(block_range);
    let mut blocks = blocks.filter(move |range| hides(&markdown[range.clone()])).peekable();
    let mut end = 0;
    markdown.split_inclusive('\n').map(move |line| {
        // Test the last character, since a list's bullet or indentation may precede the block.
        let last = end + line.trim_end().len().saturating_sub(1);
        end += line.len();
        while blocks.next_if(|range| range.end <= last).is_some() {}
        let is_hidden = blocks.peek().is_some_and(|range| range.contains(&last));
        if is_hidden { None } else { Some(line.trim()) }
    })
}

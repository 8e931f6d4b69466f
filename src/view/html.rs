//! Fills in HTML templates. Whatever a template prints is escaped, and shows its hidden characters.

use anyhow::Result;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, UndefinedBehavior, Value, escape_formatter};
use serde::Serialize;

use super::format::time_ms;
use super::money;
use crate::text;

/// Renders a template. Line ends in values are escaped too, so a template prints text line by line.
pub fn render(template: &'static str, values: &impl Serialize) -> Result<String> {
    let mut engine = Environment::new();
    let syntax = engine.syntax().to_builder().trim_blocks(true).lstrip_blocks(true).build()?;
    engine.set_syntax(syntax);
    engine.set_auto_escape_callback(|_| AutoEscape::Html);
    engine.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    engine.set_formatter(|out, state, value| match value.as_str() {
        Some(text) if !value.is_safe() => {
            escape_formatter(out, state, &Value::from(text::escape_invisible(text)))
        }
        _ => escape_formatter(out, state, value),
    });
    engine.add_filter("money", money);
    engine.add_filter("time", time_ms);
    engine.add_filter("counted", |number: u64, noun: &str| text::count(number, noun));
    engine.add_filter("grouped", |number: u64| indicatif::HumanCount(number).to_string());
    // A slash means nothing without a `<`, and paths stay searchable in the source.
    Ok(engine.render_str(template, Serde(values))?.replace("&#x2f;", "/"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_value_stays_text_on_one_line() {
        let values = serde_json::json!({"name": "\"><b>\n\n\u{202e}{{ 1 }}"});
        let template = "{% macro m(x) %}<i>{{ x }}</i>{% endmacro %}{{ m(name) }}";
        assert_eq!(
            super::render(template, &values).unwrap(),
            r"<i>&quot;&gt;&lt;b&gt;\n\n\u{202e}{{ 1 }}</i>"
        );
    }
}

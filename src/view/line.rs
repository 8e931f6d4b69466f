//! One line of terminal output. All text is sanitized on its way into one.

use std::fmt;

use anstyle::{AnsiColor, Style};

use crate::text::sanitize_line;

/// The colour or weight of some text. It only repeats what the words say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Tone {
    Plain,
    Strong,
    Quiet,
    Good,
    Warning,
    Bad,
}

/// A line made of parts, each with its tone.
#[derive(Clone, Debug, Default)]
pub struct Line(Vec<(Tone, String)>);

impl Line {
    pub fn new(tone: Tone, text: impl AsRef<str>) -> Self {
        Self::default().and(tone, text)
    }

    pub fn plain(text: impl AsRef<str>) -> Self {
        Self::new(Tone::Plain, text)
    }

    /// Appends a part.
    pub fn and(mut self, tone: Tone, text: impl AsRef<str>) -> Self {
        self.0.push((tone, sanitize_line(text.as_ref())));
        self
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = (Tone, &str)> {
        self.0.iter().map(|(tone, text)| (*tone, &**text))
    }

    /// The line without colour codes.
    pub(super) fn text(&self) -> String {
        self.parts().map(|(_, text)| text).collect()
    }

    /// A line such as "warning: text", with the label in this tone.
    pub fn labelled(tone: Tone, label: &str, text: impl AsRef<str>) -> Self {
        Self::new(tone, format!("{label}: ")).and(Tone::Plain, text)
    }
}

impl fmt::Display for Line {
    /// Writes the line with colour codes, which the output stream strips where they are not wanted.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (tone, text) in &self.0 {
            let style = match tone {
                Tone::Plain => Style::new(),
                Tone::Strong => Style::new().bold(),
                Tone::Quiet => Style::new().dimmed(),
                Tone::Good => AnsiColor::Green.on_default(),
                Tone::Warning => AnsiColor::Yellow.on_default(),
                Tone::Bad => AnsiColor::Red.on_default(),
            };
            write!(f, "{style}{text}{style:#}")?;
        }
        Ok(())
    }
}

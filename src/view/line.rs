//! One line of output. No text gets into one without being defused.

use std::fmt;

use anstyle::{AnsiColor, Style};

use crate::text::defuse_line;

/// Colour only repeats what the words say.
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

#[derive(Clone, Debug, Default)]
pub struct Line(Vec<(Tone, String)>);

impl Line {
    pub fn new(tone: Tone, text: impl AsRef<str>) -> Self {
        Self::default().and(tone, text)
    }

    pub fn plain(text: impl AsRef<str>) -> Self {
        Self::new(Tone::Plain, text)
    }

    pub fn and(mut self, tone: Tone, text: impl AsRef<str>) -> Self {
        self.0.push((tone, defuse_line(text.as_ref())));
        self
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = (Tone, &str)> {
        self.0.iter().map(|(tone, text)| (*tone, &**text))
    }

    /// Without colour codes.
    pub(super) fn text(&self) -> String {
        self.parts().map(|(_, text)| text).collect()
    }

    /// "warning: text", with the label in its tone.
    pub fn labelled(tone: Tone, label: &str, text: impl AsRef<str>) -> Self {
        Self::new(tone, format!("{label}: ")).and(Tone::Plain, text)
    }
}

impl fmt::Display for Line {
    /// With colour codes, which the output stream strips where they are not wanted.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|(tone, text)| {
            let style = match tone {
                Tone::Plain => Style::new(),
                Tone::Strong => Style::new().bold(),
                Tone::Quiet => Style::new().dimmed(),
                Tone::Good => AnsiColor::Green.on_default(),
                Tone::Warning => AnsiColor::Yellow.on_default(),
                Tone::Bad => AnsiColor::Red.on_default(),
            };
            write!(f, "{style}{text}{style:#}")
        })
    }
}

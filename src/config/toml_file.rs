//! Reads TOML files, with errors that name the place and the likely fix.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::path::Path;

use anyhow::Result;
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, IntoDeserializer};

use crate::error::{UserError, nearest};
use crate::text;

const MAX_BYTES: u64 = 1 << 20;

/// Reads a settings file as text, with a limit on its size.
pub fn read(path: &Path) -> Result<String> {
    text::read_file(path, MAX_BYTES)
}

/// Parses TOML. An error starts with `name`, the line and the column.
pub fn parse<T: DeserializeOwned>(name: impl Display, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let line = before.split('\n').count();
        let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
        let (cause, hint) = explain(error.message());
        UserError::input(format!("{name}:{line}:{column}: {cause}"), hint).into()
    })
}

/// Rewords an error of serde as a cause and a hint. Serde words a wrong name as "unknown field `a`,
/// expected one of `b`, `c`".
pub fn explain(message: &str) -> (String, String) {
    let (cause, expected) = match message.split_once(", expected") {
        Some(parts) if message.starts_with("unknown ") => parts,
        _ => return (message.trim_end().to_owned(), "correct that line".into()),
    };
    let typed = cause.split('`').nth(1).unwrap_or_default();
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let hint = match nearest(typed, known.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("use one of: {}", known.join(", ")),
    };
    (
        cause.replace("unknown field", "unknown key").replace("unknown variant", "unknown value"),
        hint,
    )
}

/// Deserializes a list, or one string that stands for a list of one.
pub fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    struct Visitor<T>(PhantomData<T>);
    impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a string or a list of strings")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
            Ok(vec![T::deserialize(text.to_owned().into_deserializer())?])
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
            Vec::deserialize(de::value::SeqAccessDeserializer::new(items))
        }
    }
    from.deserialize_any(Visitor(PhantomData))
}

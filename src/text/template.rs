//! Renders the Jinja templates of workflows. A template can read its parameters and nothing else.

use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::shell_quote;

/// Ends a loop that would not end by itself.
const MAX_INSTRUCTIONS: u64 = 1_000_000;
const MAX_BYTES: usize = 4 << 20;

/// A Jinja environment with Python's methods, a `quote` filter for the shell, and no escaping.
pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    minijinja_contrib::add_to_environment(&mut environment);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.add_filter("quote", |text: String| shell_quote(&text));
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment
}

/// Renders a template. Fails if the result is over 4 MiB.
pub fn render(
    environment: &Environment,
    template: &str,
    parameters: &Map<String, Value>,
) -> Result<String, Error> {
    let template = environment.template_from_str(template)?;
    let mut buffer = vec![0; MAX_BYTES];
    let mut output = std::io::Cursor::new(&mut buffer[..]);
    template.render_captured_to(Serde(parameters), &mut output).map_err(|error| {
        match error.kind() {
            ErrorKind::WriteFailure => Error::new(error.kind(), "it comes to more than 4 MiB"),
            _ => error,
        }
    })?;
    let length = output.position() as usize;
    Ok(String::from_utf8_lossy(&buffer[..length]).into_owned())
}

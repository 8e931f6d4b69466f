//! A workflow's parameters, and the templates that use them.

use std::collections::BTreeSet;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, bail};
use minijinja::{ErrorKind, UndefinedBehavior};
use serde_json::{Map, Value};

use super::file::{Parameter, Task, Text, problem_at};
use crate::error::{UserError, nearest};
use crate::text::template;

/// A `KEY=VALUE` from the command line.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub key: String,
    pub value: String,
}

impl FromStr for Assignment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, value) = text
            .split_once('=')
            .filter(|(key, _)| !key.trim().is_empty())
            .ok_or("it must be KEY=VALUE")?;
        Ok(Self { key: key.trim().to_owned(), value: value.to_owned() })
    }
}

/// The values of a workflow's parameters.
pub struct Parameters<'a> {
    file: &'a Path,
    pub values: Map<String, Value>,
    /// Those that may be left out, and then print as nothing.
    optional: Vec<String>,
    /// Given, and neither declared nor in a template so far.
    unused: BTreeSet<String>,
}

impl<'a> Parameters<'a> {
    /// Combines the given values with the file's defaults. `built_in` holds the values that
    /// ralphbox itself gives.
    pub fn new(
        file: &'a Path,
        root: &Task,
        given: &[Assignment],
        built_in: Map<String, Value>,
    ) -> Result<Self> {
        let mut declared = declarations(root);
        let mut parameters =
            Self { file, values: Map::new(), optional: Vec::new(), unused: BTreeSet::new() };
        for Assignment { key, value } in given {
            let declaration = declared.iter().find(|(name, _)| name.value == *key);
            if declaration.is_none() && !built_in.contains_key(key) {
                parameters.unused.insert(key.clone());
            }
            let range = declaration.and_then(|(_, parameter)| parameter.as_ref()?.range.as_deref());
            let Some(parsed) = parse_value(value, range) else {
                let range = range.unwrap_or_default();
                bail!(UserError::input(
                    format!("{key} must be of the range {range}, and is `{value}`"),
                    format!("correct -p {key}"),
                ))
            };
            parameters.values.insert(key.clone(), parsed);
        }
        parameters.values.extend(built_in);
        declared.retain(|(name, _)| !parameters.values.contains_key(&name.value));
        for (name, parameter) in declared {
            parameters.add_missing(name, parameter.as_ref())?;
        }
        Ok(parameters)
    }

    /// Handles a declared parameter that was not given: it has a default, is required or is
    /// optional.
    fn add_missing(&mut self, name: &Text, parameter: Option<&Parameter>) -> Result<()> {
        let key = &name.value;
        match parameter {
            Some(Parameter { default: Some(default), .. }) => {
                self.values.insert(key.clone(), default.clone());
            }
            Some(Parameter { required: true, .. }) => {
                let hint = match nearest(key, self.unused.iter().map(String::as_str)) {
                    Some(typed) => format!("you gave `{typed}`; did you mean -p {key}=VALUE?"),
                    None => format!("give it with -p {key}=VALUE"),
                };
                let cause = format!("the parameter `{key}` is required");
                bail!(problem_at(self.file, Some(name.referenced), &cause, &hint))
            }
            _ => self.optional.push(key.clone()),
        }
        Ok(())
    }

    /// Renders a template, and refuses a name that is no parameter. `extra_variable` is one that
    /// only this template has.
    pub fn render(&mut self, text: &Text, extra_variable: Option<&str>) -> Result<String> {
        let error_at = |error: &minijinja::Error, mut cause: String, hint: &str| {
            if let Some(line) = error.line()
                && text.value.trim_end().contains('\n')
            {
                cause += &format!(" (line {line} of this text)");
            }
            problem_at(self.file, Some(text.referenced), &cause, hint)
        };
        let bad_template = |error: minijinja::Error| {
            let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
            error_at(
                &error,
                format!("bad template: {}{detail}", error.kind()),
                "correct it; {% raw %} keeps braces as they are",
            )
        };
        let mut environment = template::environment();
        let names = environment
            .template_from_str(&text.value)
            .map_err(bad_template)?
            .undeclared_variables(false);
        self.unused.retain(|key| !names.contains(key));
        let mut values = self.values.clone();
        values.extend(extra_variable.map(|name| (name.to_owned(), "…".into())));
        let is_known = |name: &String| {
            values.contains_key(name)
                || self.optional.contains(name)
                || environment.globals().any(|(global, _)| global == name)
        };
        let unknown: BTreeSet<String> = names.into_iter().filter(|name| !is_known(name)).collect();
        let rendered = template::render(&environment, &text.value, &values);

        // Jinja prints a misspelt name as nothing. One behind `if` or `default` is meant.
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        values.extend(self.optional.iter().map(|name| (name.clone(), "".into())));
        if let Err(error) = template::render(&environment, &text.value, &values)
            && error.kind() == ErrorKind::UndefinedError
            && let Some(name) = undefined_name(&error, &text.value, &unknown)
        {
            let hint = match nearest(name, values.keys().map(String::as_str)) {
                Some(known) => format!("did you mean `{known}`?"),
                None => format!("give it with -p {name}=VALUE, or declare it under params"),
            };
            bail!(error_at(&error, format!("`{name}` is not a parameter"), &hint));
        }
        Ok(rendered.map_err(bad_template)?)
    }

    /// Fails if a given parameter is neither declared nor used. Call it after all templates are
    /// rendered.
    pub fn refuse_unused(&self) -> Result<()> {
        let Some(key) = self.unused.first() else { return Ok(()) };
        let known = self
            .optional
            .iter()
            .chain(self.values.keys())
            .map(String::as_str)
            .filter(|name| !self.unused.contains(*name));
        let hint =
            nearest(key, known).map_or("drop it".into(), |name| format!("did you mean `{name}`?"));
        bail!(UserError::input(format!("{} has no parameter `{key}`", self.file.display()), hint))
    }
}

/// The parameters that a task and all of its subtasks declare.
fn declarations(root: &Task) -> Vec<&(Text, Option<Parameter>)> {
    let mut declared = Vec::new();
    let mut tasks = vec![root];
    while let Some(task) = tasks.pop() {
        declared.extend(&task.params.0);
        tasks.extend(task.subtasks.0.iter().map(|(_, subtask)| subtask));
    }
    declared
}

/// The unknown name at the place of the error, or else the first one.
fn undefined_name<'a>(
    error: &minijinja::Error,
    template: &str,
    unknown: &'a BTreeSet<String>,
) -> Option<&'a String> {
    let place = error.range().and_then(|range| template.get(range));
    unknown.iter().find(|name| place.is_some_and(|place| place.contains(*name))).or(unknown.first())
}

/// Parses a value as YAML, or returns `None` if it is not of its declared `range`. One that is
/// declared as a string stays as it was typed: `007`, `no` or `a: b`.
fn parse_value(text: &str, range: Option<&str>) -> Option<Value> {
    let yaml = serde_saphyr::from_str_with_options::<Value>(
        text,
        serde_saphyr::options! { strict_booleans: true },
    )
    .ok();
    match range.map(str::to_lowercase).as_deref() {
        Some("string" | "str") => Some(text.into()),
        Some("integer" | "int") => yaml.filter(Value::is_i64),
        Some("float" | "number" | "double" | "decimal") => yaml.filter(Value::is_number),
        Some("boolean" | "bool") => serde_saphyr::from_str::<bool>(text).ok().map(Value::Bool),
        _ => match yaml {
            Some(value) if is_meant_as_yaml(text, &value) => Some(value),
            _ => Some(text.into()),
        },
    }
}

/// Whether to take `value` for a parameter without a range. For other text, YAML would drop what
/// follows a `#`, and take a sentence with a colon for a mapping.
fn is_meant_as_yaml(text: &str, value: &Value) -> bool {
    text.starts_with(['[', '{', '"', '\''])
        || value.is_boolean()
        || value.is_number() && serde_json::to_string(value).is_ok_and(|printed| printed == text)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_has_its_declared_range_or_else_the_one_that_it_looks_like() {
        for (text, range, value) in [
            ("007", Some("string"), Some(json!("007"))),
            ("1.10", None, Some(json!("1.10"))),
            ("02134", None, Some(json!("02134"))),
            ("7", Some("integer"), Some(json!(7))),
            ("seven", Some("integer"), None),
            ("yes", Some("boolean"), Some(json!(true))),
            ("[a, 2]", None, Some(json!(["a", 2]))),
            ("CRISPR: a review # of 2020", None, Some(json!("CRISPR: a review # of 2020"))),
        ] {
            assert_eq!(parse_value(text, range), value, "{text}");
        }
    }
}

//! A workflow's parameters, and the templates that use them.

use std::collections::BTreeSet;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, bail};
use minijinja::{ErrorKind, UndefinedBehavior};
use serde_json::{Map, Value};

use super::file::{Parameter, Task, Text, problem_at};
use crate::problem::{Problem, nearest};
use crate::text::template;

/// `KEY=VALUE`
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

pub struct Parameters<'a> {
    file: &'a Path,
    pub values: Map<String, Value>,
    /// Those that may be left out, and then print as nothing.
    optional: Vec<String>,
    /// Given, and neither declared nor in a template so far.
    unused: BTreeSet<String>,
}

impl<'a> Parameters<'a> {
    /// `built_in` holds the values that ralphbox itself gives.
    pub fn new(
        file: &'a Path,
        root: &Task,
        given: &[Assignment],
        built_in: Map<String, Value>,
    ) -> Result<Self> {
        let (mut declared, mut tasks) = (Vec::new(), vec![root]);
        while let Some(task) = tasks.pop() {
            declared.extend(&task.params.0);
            tasks.extend(task.subtasks.0.iter().map(|(_, subtask)| subtask));
        }
        let (mut values, mut unused, mut optional) = (Map::new(), BTreeSet::new(), Vec::new());
        for Assignment { key, value } in given {
            let declaration = declared.iter().find(|(name, _)| name.value == *key);
            unused.extend(
                (declaration.is_none() && !built_in.contains_key(key)).then(|| key.clone()),
            );
            let range = declaration.and_then(|(_, parameter)| parameter.as_ref()?.range.as_deref());
            let wrong = || {
                Problem::input(
                    format!(
                        "{key} must be of the range {}, and is `{value}`",
                        range.unwrap_or_default()
                    ),
                    format!("correct -p {key}"),
                )
            };
            values.insert(key.clone(), typed(value, range).ok_or_else(wrong)?);
        }
        values.extend(built_in);
        for (name, parameter) in declared
            .into_iter()
            .filter(|(name, _)| !values.contains_key(&name.value))
            .collect::<Vec<_>>()
        {
            let key = &name.value;
            match parameter {
                Some(Parameter { default: Some(default), .. }) => {
                    drop(values.insert(key.clone(), default.clone()))
                }
                Some(Parameter { required: true, .. }) => {
                    let hint = match nearest(key, unused.iter().map(String::as_str)) {
                        Some(typed) => format!("you gave `{typed}`; did you mean -p {key}=VALUE?"),
                        None => format!("give it with -p {key}=VALUE"),
                    };
                    bail!(problem_at(
                        file,
                        Some(name.referenced),
                        &format!("the parameter `{key}` is required"),
                        &hint
                    ))
                }
                _ => optional.push(key.clone()),
            }
        }
        Ok(Self { file, values, optional, unused })
    }

    /// `also` names a variable that only this template has.
    pub fn render(&mut self, text: &Text, also: Option<&str>) -> Result<String> {
        let refuse = |error: &minijinja::Error, cause: String, hint: &str| {
            let line = error
                .line()
                .filter(|_| text.value.trim_end().contains('\n'))
                .map(|line| format!(" (line {line} of this text)"));
            problem_at(self.file, Some(text.referenced), &(cause + &line.unwrap_or_default()), hint)
        };
        let bad = |error: minijinja::Error| {
            let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
            refuse(
                &error,
                format!("bad template: {}{detail}", error.kind()),
                "correct it; {% raw %} keeps braces as they are",
            )
        };
        let mut environment = template::environment();
        let names =
            environment.template_from_str(&text.value).map_err(bad)?.undeclared_variables(false);
        self.unused.retain(|key| !names.contains(key));
        let mut values = self.values.clone();
        values.extend(also.map(|name| (name.to_owned(), "…".into())));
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
            && let Some(name) = unknown
                .iter()
                .find(|name| {
                    error
                        .range()
                        .and_then(|range| text.value.get(range))
                        .is_some_and(|spot| spot.contains(*name))
                })
                .or(unknown.first())
        {
            let hint = match nearest(name, values.keys().map(String::as_str)) {
                Some(known) => format!("did you mean `{known}`?"),
                None => format!("give it with -p {name}=VALUE, or declare it under params"),
            };
            bail!(refuse(&error, format!("`{name}` is not a parameter"), &hint));
        }
        Ok(rendered.map_err(bad)?)
    }

    /// Call it after every template.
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
        bail!(Problem::input(format!("{} has no parameter `{key}`", self.file.display()), hint))
    }
}

/// A value is YAML, but text that is declared as such stays as it was typed: `007`, `no` or `a: b`.
fn typed(text: &str, range: Option<&str>) -> Option<Value> {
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
        // YAML would drop what follows a `#`, and take a sentence with a colon for a mapping.
        _ => Some(
            yaml.filter(|value| {
                text.starts_with(['[', '{', '"', '\''])
                    || value.is_boolean()
                    || value.is_number()
                        && serde_json::to_string(value).is_ok_and(|printed| printed == text)
            })
            .unwrap_or(text.into()),
        ),
    }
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
            assert_eq!(typed(text, range), value, "{text}");
        }
    }
}

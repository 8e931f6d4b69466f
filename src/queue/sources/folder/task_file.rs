//! Parses a task's Markdown file, which may have YAML front matter.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::error::UserError;
use crate::queue::Status;
use crate::queue::task::{Task, slug};
use crate::text;

const PRIORITIES: [&str; 4] = ["urgent", "high", "normal", "low"];

/// The keys that the queue reads. Other tools keep keys of their own here, which are ignored.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct FrontMatter<Names> {
    title: Option<String>,
    status: Option<String>,
    priority: Option<String>,
    #[serde(alias = "depends_on")]
    depends_on: Option<Names>,
}

impl FrontMatter<Vec<String>> {
    /// Parses the YAML. `depends-on` may be one name, which is read as text so that `001` stays so.
    fn parse(yaml: &str) -> Result<Self, serde_saphyr::Error> {
        match serde_saphyr::from_str::<Option<FrontMatter<String>>>(yaml) {
            Ok(Some(FrontMatter { title, status, priority, depends_on })) => {
                Ok(Self { title, status, priority, depends_on: depends_on.map(|name| vec![name]) })
            }
            _ => Ok(serde_saphyr::from_str::<Option<Self>>(yaml)?.unwrap_or_default()),
        }
    }
}

/// Parses the file named `id`. Its title is the front matter's, or else its first line.
pub fn parse(id: &str, text: &str) -> Result<Task> {
    let wrong = |what: String| {
        UserError::input(format!("{id}: {what}"), "correct the lines between the two `---`")
    };
    let lines: Vec<&str> = text.trim().lines().collect();
    let mut rules = lines.iter().enumerate().filter(|(_, line)| line.trim_end() == "---");
    let (matter, lines) = match (rules.next(), rules.next()) {
        (Some((0, _)), Some((end, _))) => (lines[1..end].join("\n"), &lines[end + 1..]),
        (Some((0, _)), None) => bail!(wrong("its front matter has no end".into())),
        _ => (String::new(), &lines[..]),
    };
    // The blank line keeps the line numbers of errors right.
    let matter = FrontMatter::parse(&format!("\n{matter}")).map_err(|error| {
        wrong(error.to_string().lines().next().unwrap_or_default().replacen("error: ", "", 1))
    })?;
    let priority = |word: String| {
        let named = PRIORITIES.iter().position(|name| word.eq_ignore_ascii_case(name));
        named.map(|index| index as u64 + 1).or(word.parse().ok()).with_context(|| {
            wrong(format!("the priority `{word}` is not a number, nor {}", PRIORITIES.join(", ")))
        })
    };
    let status = match matter.status.as_deref().map(slug).as_deref() {
        None | Some("to-do" | "todo" | "open") => Status::ToDo,
        Some("complete" | "done") => Status::Complete,
        Some("require-input") => Status::RequireInput,
        Some(_) => Status::Elsewhere,
    };
    let body = lines.join("\n").trim().to_owned();
    let (first, rest) = body.split_once('\n').unwrap_or((&body, ""));
    let (title, description) = match matter.title {
        Some(title) => (title, &*body),
        None if first.starts_with('#') => {
            (first.trim_matches(['#', ' ', '\t']).to_owned(), rest.trim())
        }
        None => (text::clip(first.trim(), 72), &*body),
    };
    ensure!(!title.is_empty(), UserError::input(format!("{id} is empty"), "write the task in it"));
    let file_name =
        |name: String| if name.to_lowercase().ends_with(".md") { name } else { name + ".md" };
    Ok(Task {
        id: id.to_owned(),
        title,
        description: description.to_owned(),
        status,
        priority: matter.priority.map(priority).transpose()?,
        waits_for: matter.depends_on.into_iter().flatten().map(file_name).collect(),
        ..Task::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn front_matter_is_optional_and_may_hold_other_keys() {
        let plain = parse("a.md", "\n# Add it\n\nAll of it.\n\n---\n\nMore.\n").unwrap();
        assert_eq!((&*plain.title, &*plain.description), ("Add it", "All of it.\n\n---\n\nMore."));
        let text = "---\npriority: High\ndepends-on: [b, c.md]\ntags: [x]\n---\nJust this.";
        let task = parse("a.md", text).unwrap();
        assert_eq!((&*task.title, task.priority), ("Just this.", Some(2)));
        assert_eq!(task.waits_for, ["b.md", "c.md"]);
        let numbers = parse("a.md", "---\npriority: 3\ndepends-on: 001\n---\nx").unwrap();
        assert_eq!((numbers.priority, numbers.waits_for), (Some(3), vec!["001.md".to_owned()]));
    }

    #[test]
    fn a_status_that_is_not_to_do_holds_the_task_back() {
        let status = |word| parse("a.md", &format!("---\nstatus: {word}\n---\nx")).unwrap().status;
        assert_eq!(
            ["To Do", "draft", "done"].map(status),
            [Status::ToDo, Status::Elsewhere, Status::Complete]
        );
    }

    #[test]
    fn a_file_that_is_no_task_is_named() {
        for text in ["", "---\npriority: soon\n---\nx", "---\npriority: [\n---\nx", "---\nx"] {
            assert!(parse("a.md", text).unwrap_err().to_string().starts_with("a.md"), "{text}");
        }
    }
}

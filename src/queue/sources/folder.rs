//! A folder of Markdown files. They are only read: statuses and comments are kept in the state
//! folder, and a task is to do again once its file changes.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::atomic_file;
use crate::config::trust::confine;
use crate::problem::Problem;
use crate::queue::task::{Comment, Proposal, Source, Status, Task, slug};
use crate::queue::{Listener, News};
use crate::text::{self, secrets::digest};

const MAX_BYTES: u64 = 1 << 20;
const PRIORITIES: [&str; 4] = ["urgent", "high", "normal", "low"];

pub struct Folder {
    path: PathBuf,
    /// One file of [`Notes`] for each task.
    notes: PathBuf,
    listener: Listener,
    /// What was said of files that went wrong, so that no poll repeats it.
    warnings: Mutex<HashSet<String>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Notes {
    status: Status,
    /// Of the text that the status is about.
    digest: String,
    comments: Vec<Comment>,
}

/// Other tools keep keys of their own here, which are passed over.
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
    /// One name stands for a list of one. It is asked for as text, so that `001` stays so.
    fn parse(yaml: &str) -> Result<Self, serde_saphyr::Error> {
        match serde_saphyr::from_str::<Option<FrontMatter<String>>>(yaml) {
            Ok(Some(FrontMatter { title, status, priority, depends_on })) => {
                Ok(Self { title, status, priority, depends_on: depends_on.map(|name| vec![name]) })
            }
            _ => Ok(serde_saphyr::from_str::<Option<Self>>(yaml)?.unwrap_or_default()),
        }
    }
}

impl Folder {
    pub fn locate(path: &Path, top: &Path) -> Result<PathBuf> {
        // Inside the repository the folder may be a link that someone committed.
        let place = std::path::absolute(path)?;
        if place.starts_with(top) && !place.iter().any(|part| part == "..") {
            confine(&place, top)?;
        }
        path.canonicalize().ok().filter(|real| real.is_dir()).context(Problem::input(
            format!("{} is not a folder", path.display()),
            "give a folder with a Markdown file for each task",
        ))
    }

    /// Refuses a folder with a file that is no task.
    pub fn open(path: PathBuf, notes: PathBuf, listener: Listener) -> Result<Self> {
        let folder = Self { path, notes, listener, warnings: Mutex::default() };
        let (mut ids, mut held) = (folder.ids()?, Vec::new());
        ids.sort();
        for id in &ids {
            let task = folder.read(id)?;
            held.extend(task.iter().filter(|task| task.status == Status::Elsewhere).map(|_| id));
            let awaited = task
                .filter(|task| task.status == Status::ToDo)
                .map(|task| task.waits_for)
                .unwrap_or_default();
            let is_known = |other: &String| {
                ids.contains(other)
                    || folder.notes(other).is_ok_and(|notes| notes.status == Status::Complete)
            };
            if let Some(other) = awaited.iter().find(|other| !is_known(other)) {
                let message = format!("{id} depends on {other}, which is not in the folder");
                bail!(Problem::input(message, "correct its depends-on"));
            }
        }
        if !held.is_empty() {
            let note = format!("Held back by their `status`: {}", text::list(&held, 10));
            (folder.listener)(News::Note(note));
        }
        Ok(folder)
    }

    fn ids(&self) -> Result<Vec<String>> {
        let names = fs_err::read_dir(&self.path)?.flatten().map(|entry| entry.file_name());
        let is_task = |name: &String| {
            let name = name.to_lowercase();
            name.ends_with(".md") && !name.starts_with('.') && name != "readme.md"
        };
        Ok(names.filter_map(|name| name.into_string().ok()).filter(is_task).collect())
    }

    fn read(&self, id: &str) -> Result<Option<Task>> {
        let file = self.path.join(id);
        if !file.is_file() {
            return Ok(None);
        }
        // A repository could otherwise link a private file into the prompt.
        let problem =
            Problem::input(format!("{id} leads out of its folder"), "copy the file there");
        ensure!(fs_err::canonicalize(&file)?.starts_with(&self.path), problem);
        let mut task = parse(id, &text::read_file(&file, MAX_BYTES)?)?;
        let notes = self.notes(id)?;
        let holds = notes.status == Status::InProgress || notes.digest == task.digest();
        if task.status == Status::ToDo && holds {
            task.status = notes.status;
        }
        let updated = fs_err::metadata(&file)?.modified().ok();
        Ok(Some(Task { url: file.display().to_string(), updated, ..task }))
    }

    fn notes_file(&self, id: &str) -> PathBuf {
        self.notes.join(digest(id.as_bytes())).with_extension("json")
    }

    fn notes(&self, id: &str) -> Result<Notes> {
        let file = self.notes_file(id);
        let Ok(bytes) = std::fs::read(&file) else { return Ok(Notes::default()) };
        serde_json::from_slice(&bytes)
            .context(Problem::environment(format!("{} is damaged", file.display()), "delete it"))
    }

    fn change_notes(&self, id: &str, change: impl FnOnce(&mut Notes)) -> Result<()> {
        let mut notes = self.notes(id)?;
        change(&mut notes);
        fs_err::create_dir_all(&self.notes)?;
        Ok(atomic_file::write(&self.notes_file(id), serde_json::to_vec(&notes)?)?)
    }
}

#[async_trait(?Send)]
impl Source for Folder {
    fn name(&self) -> String {
        self.path.display().to_string()
    }

    fn key(&self, id: &str) -> String {
        let (stem, slug) = (id.strip_suffix(".md"), slug(&id[..id.len().saturating_sub(3)]));
        // Two names must never come to the same branch.
        let distinct = format!("{slug}-{}", &digest(id.as_bytes())[..6]);
        if stem == Some(&slug) { slug } else { distinct.trim_start_matches('-').to_owned() }
    }

    async fn list(&self, statuses: &[Status]) -> Result<Vec<Task>> {
        let read = |id: &String| {
            let warn = |error: &anyhow::Error| {
                let text = format!("{error:#}");
                if self.warnings.lock().is_ok_and(|mut said| said.insert(text.clone())) {
                    (self.listener)(News::Warning(text));
                }
            };
            self.read(id).inspect_err(warn).ok()?.filter(|task| statuses.contains(&task.status))
        };
        Ok(self.ids()?.iter().filter_map(read).collect())
    }

    async fn get(&self, id: &str) -> Result<Option<Task>> {
        self.read(id)
    }

    async fn comments(&self, id: &str) -> Result<Vec<Comment>> {
        Ok(self.notes(id)?.comments)
    }

    async fn set_status(&self, task: &Task, status: Status) -> Result<()> {
        self.change_notes(&task.id, |notes| {
            // A round is about the text that it began with, so an edit during it brings another.
            if notes.status != Status::InProgress {
                notes.digest = task.digest();
            }
            notes.status = status;
        })
    }

    async fn comment(&self, id: &str, text: &str) -> Result<()> {
        let comment =
            Comment { author: "ralphbox".into(), text: text.into(), at: SystemTime::now() };
        self.change_notes(id, |notes| {
            // The file holds the task back for now, and it is to do once that ends.
            if comment.marker().is_some_and(|marker| marker.status == Status::Elsewhere) {
                notes.status = Status::ToDo;
            }
            notes.comments.push(comment);
        })
    }

    async fn file(&self, Proposal { title, description }: &Proposal) -> Result<()> {
        let name = format!("follow-up-{}-{}.md", slug(title), &digest(title.as_bytes())[..6]);
        let file = self.path.join(name);
        if file.symlink_metadata().is_err() {
            let status = Status::RequireInput;
            atomic_file::write(
                &file,
                format!("---\nstatus: {status}\n---\n# {title}\n\n{description}\n"),
            )?;
        }
        Ok(())
    }

    /// People delete the files of finished tasks.
    async fn is_done(&self, id: &str) -> Result<bool> {
        Ok(self.read(id)?.map_or(self.notes(id)?.status, |task| task.status) == Status::Complete)
    }

    fn how_to_queue(&self) -> String {
        "edit the task's file".into()
    }
}

fn parse(id: &str, text: &str) -> Result<Task> {
    let wrong = |what: String| {
        Problem::input(format!("{id}: {what}"), "correct the lines between the two `---`")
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
    let priority = matter.priority.map(|word| {
        let named = PRIORITIES.iter().position(|name| word.eq_ignore_ascii_case(name));
        named.map(|index| index as u64 + 1).or(word.parse().ok()).with_context(|| {
            wrong(format!("the priority `{word}` is not a number, nor {}", PRIORITIES.join(", ")))
        })
    });
    let status = match matter.status.as_deref().map(slug).as_deref() {
        None | Some("to-do" | "todo" | "open") => Status::ToDo,
        Some("complete" | "done") => Status::Complete,
        Some("require-input") => Status::RequireInput,
        Some(_) => Status::Elsewhere,
    };
    let body = lines.join("\n").trim().to_owned();
    let (first, rest) = body.split_once('\n').unwrap_or((&body, ""));
    let heading = first.starts_with('#').then(|| first.trim_matches(['#', ' ', '\t']));
    let (title, description) = match (matter.title, heading) {
        (Some(title), _) => (title, &*body),
        (None, Some(heading)) => (heading.to_owned(), rest.trim()),
        (None, None) => (text::clip(first.trim(), 72), &*body),
    };
    ensure!(!title.is_empty(), Problem::input(format!("{id} is empty"), "write the task in it"));
    let file_name =
        |name: String| if name.to_lowercase().ends_with(".md") { name } else { name + ".md" };
    Ok(Task {
        id: id.to_owned(),
        title,
        description: description.to_owned(),
        status,
        priority: priority.transpose()?,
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

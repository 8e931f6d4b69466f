//! A folder of Markdown files. They are only read: statuses and comments are kept in the state
//! folder, and a task is to do again once its file changes.

mod task_file;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::config::trust::ensure_in_repository;
use crate::error::UserError;
use crate::queue::task::{Comment, Proposal, Source, Task, slug};
use crate::queue::{QueueEvent, QueueListener, Status};
use crate::text::secrets::digest;
use crate::{atomic_file, text};

const MAX_BYTES: u64 = 1 << 20;

/// A folder as a task source. A task's id is its file name.
pub struct Folder {
    path: PathBuf,
    /// One file of [`TaskState`] for each task.
    state_folder: PathBuf,
    listener: QueueListener,
    /// The warnings that have been shown, so that no poll repeats one.
    warnings: Mutex<HashSet<String>>,
}

/// What a tracker would store for a task. It is a stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct TaskState {
    status: Status,
    /// The hash of the text that the status is about.
    digest: String,
    comments: Vec<Comment>,
}

impl Folder {
    /// Resolves the folder's real path. One inside the repository `top` must not lead out of it.
    pub fn locate(path: &Path, top: &Path) -> Result<PathBuf> {
        // Inside the repository the folder may be a link that someone committed.
        let place = std::path::absolute(path)?;
        if place.starts_with(top) && !place.iter().any(|part| part == "..") {
            ensure_in_repository(&place, top)?;
        }
        path.canonicalize().ok().filter(|real| real.is_dir()).context(UserError::input(
            format!("{} is not a folder", path.display()),
            "give a folder with a Markdown file for each task",
        ))
    }

    /// Opens the folder. Fails if a file is not a valid task, or depends on an unknown one.
    pub fn open(path: PathBuf, state_folder: PathBuf, listener: QueueListener) -> Result<Self> {
        let folder = Self { path, state_folder, listener, warnings: Mutex::default() };
        let mut ids = folder.ids()?;
        let mut held = Vec::new();
        ids.sort();
        for id in &ids {
            let Some(task) = folder.read(id)? else { continue };
            if task.status == Status::Elsewhere {
                held.push(id);
            }
            if task.status != Status::ToDo {
                continue;
            }
            let is_known = |other: &String| {
                ids.contains(other)
                    || folder.state(other).is_ok_and(|state| state.status == Status::Complete)
            };
            if let Some(other) = task.waits_for.iter().find(|other| !is_known(other)) {
                let message = format!("{id} depends on {other}, which is not in the folder");
                bail!(UserError::input(message, "correct its depends-on"));
            }
        }
        if !held.is_empty() {
            let note = format!("Held back by their `status`: {}", text::list(&held, 10));
            (folder.listener)(QueueEvent::Note(note));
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
            UserError::input(format!("{id} leads out of its folder"), "copy the file there");
        ensure!(fs_err::canonicalize(&file)?.starts_with(&self.path), problem);
        let mut task = task_file::parse(id, &text::read_file(&file, MAX_BYTES)?)?;
        let state = self.state(id)?;
        let state_applies = state.status == Status::InProgress || state.digest == task.digest();
        if task.status == Status::ToDo && state_applies {
            task.status = state.status;
        }
        let updated = fs_err::metadata(&file)?.modified().ok();
        Ok(Some(Task { url: file.display().to_string(), updated, ..task }))
    }

    fn state_file(&self, id: &str) -> PathBuf {
        self.state_folder.join(digest(id.as_bytes())).with_extension("json")
    }

    fn state(&self, id: &str) -> Result<TaskState> {
        let file = self.state_file(id);
        let Ok(bytes) = std::fs::read(&file) else { return Ok(TaskState::default()) };
        serde_json::from_slice(&bytes)
            .context(UserError::environment(format!("{} is damaged", file.display()), "delete it"))
    }

    fn update_state(&self, id: &str, change: impl FnOnce(&mut TaskState)) -> Result<()> {
        let mut state = self.state(id)?;
        change(&mut state);
        fs_err::create_dir_all(&self.state_folder)?;
        Ok(atomic_file::write(&self.state_file(id), serde_json::to_vec(&state)?)?)
    }
}

#[async_trait(?Send)]
impl Source for Folder {
    fn name(&self) -> String {
        self.path.display().to_string()
    }

    fn key(&self, id: &str) -> String {
        let stem = id.strip_suffix(".md");
        let slug = slug(&id[..id.len().saturating_sub(3)]);
        // Two names must never come to the same branch.
        let distinct = format!("{slug}-{}", &digest(id.as_bytes())[..6]);
        if stem == Some(&slug) { slug } else { distinct.trim_start_matches('-').to_owned() }
    }

    async fn list(&self, statuses: &[Status]) -> Result<Vec<Task>> {
        let read = |id: &String| {
            let warn = |error: &anyhow::Error| {
                let text = format!("{error:#}");
                if self.warnings.lock().is_ok_and(|mut shown| shown.insert(text.clone())) {
                    (self.listener)(QueueEvent::Warning(text));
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
        Ok(self.state(id)?.comments)
    }

    async fn set_status(&self, task: &Task, status: Status) -> Result<()> {
        self.update_state(&task.id, |state| {
            // A round is about the text that it began with, so an edit during it brings another.
            if state.status != Status::InProgress {
                state.digest = task.digest();
            }
            state.status = status;
        })
    }

    async fn comment(&self, id: &str, text: &str) -> Result<()> {
        let comment =
            Comment { author: "ralphbox".into(), text: text.into(), at: SystemTime::now() };
        self.update_state(id, |state| {
            // The file holds the task back for now, and it is to do once that ends.
            if comment.marker().is_some_and(|marker| marker.status == Status::Elsewhere) {
                state.status = Status::ToDo;
            }
            state.comments.push(comment);
        })
    }

    async fn create_task(&self, Proposal { title, description }: &Proposal) -> Result<()> {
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

    /// Falls back to the stored status, since people delete the files of finished tasks.
    async fn is_done(&self, id: &str) -> Result<bool> {
        Ok(self.read(id)?.map_or(self.state(id)?.status, |task| task.status) == Status::Complete)
    }

    fn how_to_queue(&self) -> String {
        "edit the task's file".into()
    }
}

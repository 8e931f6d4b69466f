//! Reads all the lists of one commit, and compares them with those of another.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use anyhow::{Result, anyhow, bail};

use super::{Item, markdown, prd};
use crate::checks::Feature;
use crate::config::until::Until;
use crate::domain::{ChecklistProgress, Oid, RunConfig, RunHeader};
use crate::error::UserError;
use crate::git::Store;
use crate::text;

const MAX_FILE_BYTES: u64 = 4 << 20;
/// The most vanished items that are named, since each verdict repeats them.
const MAX_NAMED: usize = 200;

/// A name's words in lower case and without articles, each followed by a space. An item still
/// begins with these after an agent has added a note to it or tidied its wording.
fn normalized(name: &str) -> String {
    let words = name.split(|c: char| !c.is_alphanumeric()).map(str::to_lowercase);
    words
        .filter(|word| !["", "a", "an", "the"].contains(&&**word))
        .flat_map(|word| [word, " ".into()])
        .collect()
}

/// Whether a note says that the item was not done after all.
fn gives_up(note: &str) -> bool {
    [
        "skip",
        "not needed",
        "won t",
        "wontfix",
        "deferred",
        "dropped",
        "obsolete",
        "out of scope",
        "cancel",
    ]
    .iter()
    .any(|words| note.contains(words))
}

/// The items of all the run's lists, as one commit has them.
#[derive(Debug, Default)]
pub struct Checklist {
    items: Vec<Item>,
    /// Lists that are missing or empty.
    missing_lists: Vec<String>,
    unreadable: Vec<String>,
}

/// What has changed from one checklist to a later one.
#[derive(Debug, Default)]
pub struct ChecklistDiff {
    pub ticked: Vec<Item>,
    /// The names of open items that were deleted.
    pub vanished: Vec<String>,
}

impl Checklist {
    pub fn read(run: &RunConfig, store: &Store, commit: &Oid) -> Result<Self> {
        let mut list = Self::default();
        for until in &run.settings.until {
            let Some(name) = until.path() else { continue };
            let path = run.path_of(name);
            let count_before = list.items.len() + list.unreadable.len();
            if let Until::Bdd(_) = until {
                for feature in Feature::all(store, commit, &path)? {
                    list.add_feature(feature);
                }
            } else if let Some(bytes) = store.bytes(format!("{commit}:{path}"))? {
                match parse(until, name, &bytes[..]) {
                    Ok(items) => list.items.extend(items),
                    Err(error) => list.unreadable.push(text::clip(&error.to_string(), 300)),
                }
            }
            if list.items.len() + list.unreadable.len() == count_before {
                list.missing_lists.push(format!("{name} is missing or has no items"));
            }
        }
        Ok(list)
    }

    fn add_feature(&mut self, feature: Feature) {
        if let Err(error) = &feature.scenarios {
            self.unreadable.push(format!("{}: {error}", feature.path));
        }
        self.items.push(Item {
            id: Some(feature.path),
            is_feature: true,
            ..Item::new(&feature.name, feature.is_done)
        });
    }

    /// Refuses a list that a new run could not go by.
    pub fn validate_start(start: &RunHeader, store: &Store) -> Result<()> {
        let list = Self::read(start, store, &start.origin.commit)?;
        if let Some(reason) = list.unreadable.first() {
            bail!(UserError::input(reason, "correct that file"));
        }
        for name in start.settings.until.iter().filter_map(Until::path) {
            let path = start.path_of(name);
            if is_on_disk(&start.repository.join(&path))
                && start.settings.from.is_none()
                && start.lineage.is_none()
                && store.files_below(&start.origin.commit, &path)?.is_empty()
            {
                bail!(UserError::input(
                    format!(
                        "{name} is ignored or left out, so the run could not keep its progress there"
                    ),
                    format!("add it to git with `git add --force {}`", text::shell_quote(name))
                ));
            }
        }
        Ok(())
    }

    /// Describes the first few lists that are missing, empty or unreadable.
    pub fn problems(&self) -> impl Iterator<Item = &String> {
        self.missing_lists.iter().chain(&self.unreadable).take(5)
    }

    /// Whether every item is done. True if the run has no checklist.
    pub fn is_finished(&self) -> bool {
        self.problems().next().is_none() && self.items.iter().all(|item| item.is_done)
    }

    /// How many items are done, unless there are no items.
    pub fn progress(&self) -> Option<ChecklistProgress> {
        let done = self.items.iter().filter(|item| item.is_done).count();
        (!self.items.is_empty()).then_some(ChecklistProgress { done, total: self.items.len() })
    }

    /// Compares with an earlier checklist. `missing` names the items that had vanished before, and
    /// may be back.
    pub fn since(&self, earlier: &Self, missing: &[String]) -> ChecklistDiff {
        let mut by_key: HashMap<&str, Vec<&Item>> = HashMap::new();
        for item in earlier.items.iter().rev() {
            by_key.entry(item.key()).or_default().push(item);
        }
        let mut ticked = Vec::new();
        let mut new = Vec::new();
        for item in &self.items {
            match by_key.get_mut(item.key()).and_then(Vec::pop) {
                Some(before) if item.is_done && !before.is_done => ticked.push(item),
                Some(_) => {}
                None => new.push(item),
            }
        }
        let mut gone: Vec<&Item> = by_key.into_values().flatten().collect();
        gone.sort_by_key(|item| std::ptr::from_ref(*item));
        let named: HashSet<&str> =
            gone.iter().copied().chain(&self.items).map(|item| &*item.name).collect();
        let still_missing =
            missing.iter().filter(|name| !named.contains(name.as_str())).map(|name| (name, false));

        let mut new: BTreeMap<(String, usize), &Item> = new
            .into_iter()
            .enumerate()
            .map(|(index, item)| ((normalized(&item.name), index), item))
            .collect();
        let mut vanished = Vec::new();
        for (name, was_done) in
            gone.iter().map(|item| (&item.name, item.is_done)).chain(still_missing)
        {
            let start = normalized(name);
            let successor = new.range((start.clone(), 0)..).next().map(|(key, _)| key.clone());
            let successor = successor.filter(|(words, _)| {
                words.strip_prefix(&start).is_some_and(|note| was_done || !gives_up(note))
            });
            match successor.and_then(|key| new.remove(&key)) {
                _ if was_done => {}
                Some(item) if item.is_done => ticked.push(item),
                Some(_) => {}
                None => vanished.push(name.clone()),
            }
        }
        if vanished.len() > MAX_NAMED + 1 {
            let rest = vanished.split_off(MAX_NAMED).len();
            vanished.insert(0, format!("{rest} items besides those that are named"));
        }
        ticked.extend(new.into_values().filter(|item| item.is_done));
        ticked.sort_by_key(|item| std::ptr::from_ref(*item));
        ChecklistDiff { ticked: ticked.into_iter().cloned().collect(), vanished }
    }
}

/// The items of the plan or `prd.json` that is called `name`.
fn parse(until: &Until, name: &str, bytes: &[u8]) -> Result<Vec<Item>> {
    let text = text::read_text(bytes, name, MAX_FILE_BYTES)?;
    match until {
        Until::Prd(_) => prd::items(&text).map_err(|error| anyhow!("{name}: {error}")),
        _ => Ok(markdown::items(&text)),
    }
}

/// Whether the path is a file, or a folder with a feature in it.
fn is_on_disk(path: &Path) -> bool {
    if path.is_file() {
        return true;
    }
    let Ok(files) = path.read_dir() else { return false };
    files.flatten().any(|file| file.path().extension().is_some_and(|kind| kind == "feature"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names of what was ticked, and of what vanished.
    fn diff(before: &str, after: &str, missing: &[&str]) -> String {
        let list = |text| Checklist { items: markdown::items(text), ..Checklist::default() };
        let missing: Vec<String> = missing.iter().map(ToString::to_string).collect();
        let ChecklistDiff { ticked, vanished } = list(after).since(&list(before), &missing);
        format!(
            "{} / {}",
            ticked.into_iter().map(|item| item.name).collect::<Vec<_>>().join(", "),
            vanished.join(", ")
        )
    }

    #[test]
    fn an_item_that_gains_a_note_is_ticked_and_has_not_vanished() {
        assert_eq!(
            diff("- [ ] Add a parser", "- [x] Add a parser (in parse.py)", &[]),
            "Add a parser (in parse.py) / "
        );
        assert_eq!(
            diff("- [ ] Handle empty input files", "- [ ] Handle the empty input files", &[]),
            " / "
        );
    }

    #[test]
    fn an_open_item_that_is_deleted_has_vanished_however_like_another_it_is() {
        assert_eq!(
            diff("- [ ] Step 1\n- [ ] Step 2\n- [x] Old", "- [x] Step 1", &[]),
            "Step 1 / Step 2"
        );
        assert_eq!(
            diff("- [ ] Write the step 1", "- [x] Write the step 12", &[]),
            "Write the step 12 / Write the step 1"
        );
        assert_eq!(diff("- [ ] Test it\n- [ ] Test it", "- [x] Test it", &[]), "Test it / Test it");
    }

    #[test]
    fn so_has_one_that_became_another_or_was_given_up() {
        assert_eq!(
            diff("- [ ] Test the import", "- [ ] Test the export", &[]),
            " / Test the import"
        );
        assert!(
            diff("- [ ] Add docs", "- [x] ~~Add docs~~ (skipped)", &[]).ends_with("/ Add docs")
        );
        let items = |count, mark, note| {
            (0..count).map(|n| format!("- [{mark}] Item {n}{note}\n")).collect::<String>()
        };
        assert!(
            diff(&items(150, ' ', ""), &items(149, 'x', " (done)"), &[]).ends_with("/ Item 149")
        );
    }

    #[test]
    fn it_stays_missing_until_it_is_back() {
        assert_eq!(diff("- [x] a", "- [x] a", &["b"]), " / b");
        assert_eq!(diff("- [x] a", "- [x] a\n- [ ] b", &["b"]), " / ");
    }
}

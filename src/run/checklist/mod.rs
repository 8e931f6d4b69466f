//! The lists of work that `--until plan`, `prd` and `bdd` go by, as a commit has them.

mod formats;

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, bail};

use crate::config::until::Until;
use crate::gate::Feature;
use crate::journal::Oid;
use crate::journal::event::{Brief, Progress, Start};
use crate::problem::Problem;
use crate::text;
use crate::workspace::Store;

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_NAME_CHARS: usize = 200;
/// Of the items that have vanished. Each verdict repeats them.
const MAX_NAMED: usize = 200;

#[derive(Clone, Debug)]
pub struct Item {
    pub name: String,
    /// What identifies it when its name changes, if anything does.
    id: Option<String>,
    is_done: bool,
    pub is_feature: bool,
}

impl Item {
    fn new(name: &str, is_done: bool) -> Self {
        let name =
            text::clip(&name.split_whitespace().collect::<Vec<_>>().join(" "), MAX_NAME_CHARS);
        Self { name, id: None, is_done, is_feature: false }
    }

    fn key(&self) -> &str {
        self.id.as_deref().unwrap_or(&self.name)
    }
}

/// A name's words, each followed by a space. Agents add a note to an item as they tick it, or
/// tidy its wording, and these then still begin the same.
fn gist(name: &str) -> String {
    let words = name.split(|c: char| !c.is_alphanumeric()).map(str::to_lowercase);
    words
        .filter(|word| !["", "a", "an", "the"].contains(&&**word))
        .flat_map(|word| [word, " ".into()])
        .collect()
}

/// A note that says that the item was not done after all.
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

#[derive(Debug, Default)]
pub struct Checklist {
    items: Vec<Item>,
    /// Lists that are missing or empty.
    gaps: Vec<String>,
    unreadable: Vec<String>,
}

/// What one checklist makes of an earlier one.
#[derive(Debug, Default)]
pub struct Headway {
    pub ticked: Vec<Item>,
    pub vanished: Vec<String>,
}

impl Checklist {
    pub fn read(run: &Brief, store: &Store, commit: &Oid) -> Result<Self> {
        let mut list = Self::default();
        for until in &run.settings.until {
            let Some(name) = until.path() else { continue };
            let (path, known) = (run.path_of(name), list.items.len() + list.unreadable.len());
            if let Until::Bdd(_) = until {
                Feature::all(store, commit, &path)?
                    .into_iter()
                    .for_each(|feature| list.add_feature(feature));
            } else if let Some(bytes) = store.bytes(format!("{commit}:{path}"))? {
                let items =
                    text::read_text(&bytes[..], name, MAX_FILE_BYTES).and_then(
                        |text| match until {
                            Until::Prd(_) => formats::prd(&text)
                                .map_err(|error| anyhow::anyhow!("{name}: {error}")),
                            _ => Ok(formats::plan(&text)),
                        },
                    );
                match items {
                    Ok(items) => list.items.extend(items),
                    Err(error) => list.unreadable.push(text::clip(&error.to_string(), 300)),
                }
            }
            if list.items.len() + list.unreadable.len() == known {
                list.gaps.push(format!("{name} is missing or has no items"));
            }
        }
        Ok(list)
    }

    fn add_feature(&mut self, feature: Feature) {
        self.unreadable
            .extend(feature.scenarios.err().map(|error| format!("{}: {error}", feature.path)));
        self.items.push(Item {
            id: Some(feature.path),
            is_feature: true,
            ..Item::new(&feature.name, feature.is_done)
        });
    }

    /// Refuses a list that a new run could not go by.
    pub fn vet(start: &Start, store: &Store) -> Result<()> {
        let list = Self::read(start, store, &start.origin.commit)?;
        if let Some(reason) = list.unreadable.first() {
            bail!(Problem::input(reason, "correct that file"));
        }
        for name in start.settings.until.iter().filter_map(Until::path) {
            let path = start.path_of(name);
            let on_disk = start.repository.join(&path);
            let is_there = on_disk.is_file()
                || on_disk.read_dir().is_ok_and(|mut files| {
                    files.any(|file| {
                        file.is_ok_and(|file| {
                            file.path().extension().is_some_and(|kind| kind == "feature")
                        })
                    })
                });
            if is_there
                && start.settings.from.is_none()
                && start.lineage.is_none()
                && store.files_below(&start.origin.commit, &path)?.is_empty()
            {
                bail!(Problem::input(
                    format!(
                        "{name} is ignored or left out, so the run could not keep its progress there"
                    ),
                    format!("add it to git with `git add --force {}`", text::shell_word(name))
                ));
            }
        }
        Ok(())
    }

    pub fn troubles(&self) -> impl Iterator<Item = &String> {
        self.gaps.iter().chain(&self.unreadable).take(5)
    }

    pub fn is_finished(&self) -> bool {
        self.troubles().next().is_none() && self.items.iter().all(|item| item.is_done)
    }

    pub fn progress(&self) -> Option<Progress> {
        let done = self.items.iter().filter(|item| item.is_done).count();
        (!self.items.is_empty()).then_some(Progress { done, total: self.items.len() })
    }

    /// `missing` had vanished before, and may be back.
    pub fn since(&self, earlier: &Self, missing: &[String]) -> Headway {
        let mut by_key: HashMap<&str, Vec<&Item>> = HashMap::new();
        earlier
            .items
            .iter()
            .rev()
            .for_each(|item| by_key.entry(item.key()).or_default().push(item));
        let (mut ticked, mut new) = (Vec::new(), Vec::new());
        for item in &self.items {
            match by_key.get_mut(item.key()).and_then(Vec::pop) {
                Some(before) => ticked.extend((item.is_done && !before.is_done).then_some(item)),
                None => new.push(item),
            }
        }
        let mut gone: Vec<&Item> = by_key.into_values().flatten().collect();
        gone.sort_by_key(|item| std::ptr::from_ref(*item));
        let named: HashSet<&str> =
            gone.iter().copied().chain(&self.items).map(|item| &*item.name).collect();
        let still =
            missing.iter().filter(|name| !named.contains(name.as_str())).map(|name| (name, false));

        let mut new: BTreeMap<(String, usize), &Item> = new
            .into_iter()
            .enumerate()
            .map(|(index, item)| ((gist(&item.name), index), item))
            .collect();
        let mut vanished = Vec::new();
        for (name, was_done) in gone.iter().map(|item| (&item.name, item.is_done)).chain(still) {
            let start = gist(name);
            let successor = new.range((start.clone(), 0)..).next().map(|(key, _)| key.clone());
            let successor = successor.filter(|(words, _)| {
                words.strip_prefix(&start).is_some_and(|note| was_done || !gives_up(note))
            });
            match successor.and_then(|key| new.remove(&key)) {
                Some(item) => ticked.extend((item.is_done && !was_done).then_some(item)),
                None => vanished.extend((!was_done).then(|| name.clone())),
            }
        }
        if vanished.len() > MAX_NAMED + 1 {
            let rest = vanished.split_off(MAX_NAMED).len();
            vanished.insert(0, format!("{rest} items besides those that are named"));
        }
        ticked.extend(new.into_values().filter(|item| item.is_done));
        ticked.sort_by_key(|item| std::ptr::from_ref(*item));
        Headway { ticked: ticked.into_iter().cloned().collect(), vanished }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names of what was ticked, and of what vanished.
    fn headway(before: &str, after: &str, missing: &[&str]) -> String {
        let list = |text| Checklist { items: formats::plan(text), ..Checklist::default() };
        let missing: Vec<String> = missing.iter().map(ToString::to_string).collect();
        let Headway { ticked, vanished } = list(after).since(&list(before), &missing);
        format!(
            "{} / {}",
            ticked.into_iter().map(|item| item.name).collect::<Vec<_>>().join(", "),
            vanished.join(", ")
        )
    }

    #[test]
    fn an_item_that_gains_a_note_is_ticked_and_has_not_vanished() {
        assert_eq!(
            headway("- [ ] Add a parser", "- [x] Add a parser (in parse.py)", &[]),
            "Add a parser (in parse.py) / "
        );
        assert_eq!(
            headway("- [ ] Handle empty input files", "- [ ] Handle the empty input files", &[]),
            " / "
        );
    }

    #[test]
    fn an_open_item_that_is_deleted_has_vanished_however_like_another_it_is() {
        assert_eq!(
            headway("- [ ] Step 1\n- [ ] Step 2\n- [x] Old", "- [x] Step 1", &[]),
            "Step 1 / Step 2"
        );
        assert_eq!(
            headway("- [ ] Write the step 1", "- [x] Write the step 12", &[]),
            "Write the step 12 / Write the step 1"
        );
        assert_eq!(
            headway("- [ ] Test it\n- [ ] Test it", "- [x] Test it", &[]),
            "Test it / Test it"
        );
    }

    #[test]
    fn so_has_one_that_became_another_or_was_given_up() {
        assert_eq!(
            headway("- [ ] Test the import", "- [ ] Test the export", &[]),
            " / Test the import"
        );
        assert!(
            headway("- [ ] Add docs", "- [x] ~~Add docs~~ (skipped)", &[]).ends_with("/ Add docs")
        );
        let items = |count, mark, note| {
            (0..count).map(|n| format!("- [{mark}] Item {n}{note}\n")).collect::<String>()
        };
        assert!(
            headway(&items(150, ' ', ""), &items(149, 'x', " (done)"), &[]).ends_with("/ Item 149")
        );
    }

    #[test]
    fn it_stays_missing_until_it_is_back() {
        assert_eq!(headway("- [x] a", "- [x] a", &["b"]), " / b");
        assert_eq!(headway("- [x] a", "- [x] a\n- [ ] b", &["b"]), " / ");
    }
}

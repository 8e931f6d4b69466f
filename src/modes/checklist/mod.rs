//! The lists of work that `--until plan`, `prd` and `bdd` go by.

mod item;
mod list;
mod markdown;
mod prd;
mod progress;

pub use item::Item;
pub use list::Checklist;
pub use progress::ChecklistStatus;

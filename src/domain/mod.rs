//! The values that a run is described in: ids, checks, steps, verdicts and stops. They are part of the stored format.

mod check;
mod checkout;
mod command_end;
mod cost;
mod ids;
mod origin;
mod run_config;
mod side_work;
pub mod step;
mod stop;
mod verdict;

pub use check::{Check, CheckRun, Criteria, Obstacle, all_passed};
pub use checkout::{CheckoutId, FolderIdentity};
pub use command_end::CommandEnd;
pub use cost::{Charge, Tokens};
pub use ids::{Oid, RunId};
pub use origin::{Author, LeftOut, Origin};
pub use run_config::{AgentImage, Lineage, RunConfig, RunHeader, ServiceImage, Task};
pub use side_work::{SideItem, SideKind, SideWork};
pub use stop::{Limit, Outcome, RunEnding, RunSummary, Stop, StopCause};
pub use verdict::{
    AgentEnd, ChecklistProgress, Claim, Collection, DiffStat, Guard, GuardRefusal, GuardWarning,
    ReviewDecision, Verdict,
};

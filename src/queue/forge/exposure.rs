//! Finds the GitHub workflows that would check out an agent's code with the repository's secrets,
//! although its commits are marked `[skip ci]` or pushed to a fork.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use crate::domain::Oid;
use crate::git::Repository;

/// Events that check out the pull request by default. They have no secrets if it is from a fork.
const REVIEW_EVENTS: [&str; 2] = ["pull_request_review", "pull_request_review_comment"];
/// An event that checks out the base, unless a step names the pull request.
const TARGET_EVENT: &str = "pull_request_target";

/// A workflow file, and the event on which it would run an agent's code with secrets.
pub struct ExposedWorkflow {
    pub path: String,
    pub event: &'static str,
}

/// Finds the first exposed workflow in a commit. The queue's branches start with `prefix`.
pub fn exposed_workflow(
    repository: &Repository,
    commit: &Oid,
    prefix: &str,
    is_fork: bool,
) -> Result<Option<ExposedWorkflow>> {
    let paths = repository.paths(Some(commit), Path::new(".github/workflows"), "ml")?;
    let exposed = |path: String| {
        let event =
            exposing_event(&repository.text_at(commit, Path::new(&path))?, prefix, is_fork)?;
        Some(ExposedWorkflow { path, event })
    };
    Ok(paths.into_iter().find_map(exposed))
}

fn exposing_event(yaml: &str, prefix: &str, is_fork: bool) -> Option<&'static str> {
    let workflow: Value = serde_saphyr::from_str(yaml).ok()?;
    let is_on = |event: &&str| match &workflow["on"] {
        Value::Array(events) => events.iter().any(|one| one == event),
        events => events == event || events.get(event).is_some(),
    };
    // A job whose condition names the queue's branches is taken to exclude them.
    let is_guarded = |job: &&Value| job["if"].as_str().is_some_and(|test| test.contains(prefix));
    let jobs = workflow["jobs"].as_object()?.values().filter(|job| !is_guarded(job));
    let steps: Vec<&Value> = jobs.filter_map(|job| job["steps"].as_array()).flatten().collect();
    let has = |value: &Value, parts: &[&str]| {
        value.as_str().is_some_and(|text| parts.iter().any(|part| text.contains(part)))
    };
    let checks_out = |step: &Value| has(&step["uses"], &["actions/checkout@"]);
    let names_the_pull = steps.iter().any(|step| {
        checks_out(step) && has(&step["with"]["ref"], &["head", "merge"])
            || has(&step["run"], &["gh pr checkout"])
    });
    let takes_the_default =
        steps.iter().any(|step| checks_out(step) && step["with"]["ref"].is_null());
    let mut events = Vec::new();
    if names_the_pull {
        events.push(TARGET_EVENT);
    }
    if !is_fork && (names_the_pull || takes_the_default) {
        events.extend(REVIEW_EVENTS);
    }
    events.into_iter().find(is_on)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workflow_is_exposed_by_its_event_and_its_checkout_together() {
        let plain = "uses: actions/checkout@v4";
        let head = "{uses: actions/checkout@v4, with: {ref: '${{ github.head_ref }}'}}";
        for (on, step, is_fork, event) in [
            ("[push, pull_request]", head, false, None),
            ("pull_request_target", plain, false, None),
            ("pull_request_target", head, true, Some(TARGET_EVENT)),
            ("[pull_request_target]", "run: gh pr checkout 1", false, Some(TARGET_EVENT)),
            ("{pull_request_review: null}", plain, false, Some(REVIEW_EVENTS[0])),
            ("{pull_request_review: null}", plain, true, None),
            ("pull_request_review_comment", "run: echo", false, None),
        ] {
            let yaml = format!("on: {on}\njobs:\n  a:\n    steps:\n      - {step}\n");
            assert_eq!(exposing_event(&yaml, "ralphbox/", is_fork), event, "{yaml}");
        }
    }
}

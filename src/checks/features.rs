//! Reads Gherkin features, and checks a runner's report against those that are tagged as done.

use std::collections::HashMap;
use std::io::Read;

use anyhow::Result;
use gherkin::{GherkinEnv, Scenario};
use serde::Deserialize;

use crate::domain::Oid;
use crate::git::Store;
use crate::text;

const DONE: &str = "status-done";
const MAX_FILE_BYTES: u64 = 1 << 20;
pub(super) const MAX_REPORT_BYTES: usize = 64 << 20;

/// One `.feature` file.
pub struct Feature {
    pub path: String,
    pub name: String,
    /// Whether the feature's only status tag is `@status-done`.
    pub is_done: bool,
    /// How many scenarios it has, counting each row of an outline, or why they cannot be counted.
    pub scenarios: Result<usize, String>,
}

impl Feature {
    /// Reads every feature below `folder`, which is a path from the repository's top.
    pub fn all(store: &Store, commit: &Oid, folder: &str) -> Result<Vec<Self>> {
        let mut files = store.files_below(commit, folder)?;
        files.retain(|file| file.path.ends_with(b".feature"));
        let mut features = Vec::new();
        store.read_objects(files.iter().map(|file| &file.blob.id), |index, _, content| {
            let path = files[index].path.to_string();
            features.push(Self::read(path, content));
            Ok(())
        })?;
        Ok(features)
    }

    fn read(path: String, content: impl Read) -> Self {
        let parsed = text::read_text(content, "it", MAX_FILE_BYTES).and_then(|text| {
            gherkin::Feature::parse(text + "\n", GherkinEnv::default()).map_err(not_gherkin)
        });
        match parsed {
            Ok(feature) => {
                let in_rules = feature.rules.iter().flat_map(|rule| &rule.scenarios);
                let statuses = || feature.tags.iter().filter(|tag| tag.starts_with("status-"));
                Self {
                    path,
                    is_done: statuses().count() > 0 && statuses().all(|tag| tag == DONE),
                    scenarios: Ok(feature
                        .scenarios
                        .iter()
                        .chain(in_rules)
                        .map(expected_runs)
                        .sum()),
                    name: feature.name,
                }
            }
            Err(error) => Self {
                name: path.clone(),
                path,
                is_done: false,
                scenarios: Err(text::clip(&format!("{error:#}"), 200)),
            },
        }
    }
}

/// Shortens the parser's message, which goes on to list the tokens of its grammar.
fn not_gherkin(error: gherkin::ParseError) -> anyhow::Error {
    let message = error.to_string();
    anyhow::anyhow!(
        "it is not valid Gherkin{}",
        message.trim_start_matches("Error").split(": ").next().unwrap_or_default()
    )
}

/// How many times a scenario must run. An outline without examples counts as one: it never runs,
/// and so cannot pass.
fn expected_runs(scenario: &Scenario) -> usize {
    let tables = scenario.examples.iter().filter_map(|examples| examples.table.as_ref());
    tables.map(|table| table.rows.len().saturating_sub(1)).sum::<usize>().max(1)
}

/// A feature in Cucumber's JSON, as behave and Cucumber itself write it.
#[derive(Deserialize)]
struct ReportedFeature {
    #[serde(alias = "uri")]
    location: String,
    #[serde(default)]
    elements: Vec<ReportedScenario>,
}

#[derive(Deserialize)]
struct ReportedScenario {
    #[serde(default, rename = "type")]
    kind: String,
    #[serde(default)]
    name: String,
    status: Option<String>,
    #[serde(default)]
    steps: Vec<ReportedStep>,
}

#[derive(Deserialize)]
struct ReportedStep {
    result: Option<StepResult>,
}

#[derive(Deserialize)]
struct StepResult {
    status: String,
}

impl ReportedScenario {
    /// The scenario's first status that is not `passed`. One without steps is `empty`.
    fn failed_status(&self) -> Option<&str> {
        let steps = self
            .steps
            .iter()
            .map(|step| step.result.as_ref().map_or("skipped", |result| &result.status));
        let mut statuses = steps.chain(self.status.as_deref());
        match statuses.find(|status| *status != "passed") {
            None if self.steps.is_empty() => Some("empty"),
            status => status,
        }
    }
}

/// Says which features in `done` did not pass, going by the runner's report. `path_of` turns a file
/// name from the report into a path from the repository's top.
pub(super) fn violations(
    done: &[Feature],
    report: &[u8],
    path_of: impl Fn(&str) -> String,
) -> Vec<String> {
    let Ok(report) = serde_json::from_slice::<Vec<ReportedFeature>>(report) else {
        return vec![
            "The runner left no Cucumber JSON in $REPORT, so no scenario is known to have run."
                .into(),
        ];
    };
    let mut ran: HashMap<String, Vec<ReportedScenario>> = HashMap::new();
    for feature in report {
        let file = feature.location.trim_end_matches(|c: char| c.is_ascii_digit() || c == ':');
        let scenarios = feature.elements.into_iter().filter(|element| element.kind != "background");
        ran.entry(path_of(file.trim_start_matches("file:"))).or_default().extend(scenarios);
    }
    let violation = |feature: &Feature| {
        let scenarios = ran.get(&feature.path).map_or(&[][..], Vec::as_slice);
        let why = why_not_done(feature, scenarios)?;
        Some(text::clip(&format!("{} is tagged @{DONE}, but {why}.", feature.path), 600))
    };
    done.iter().filter_map(violation).take(20).collect()
}

/// Why a feature does not count as done, given those of its scenarios that ran.
fn why_not_done(feature: &Feature, ran: &[ReportedScenario]) -> Option<String> {
    let expected = *feature.scenarios.as_ref().ok()?;
    let describe = |scenario: &ReportedScenario| {
        Some(format!("`{}` is {}", scenario.name, scenario.failed_status()?))
    };
    let failed: Vec<String> = ran.iter().filter_map(describe).collect();
    if !failed.is_empty() {
        Some(text::list(&failed, 5))
    } else if expected == 0 {
        Some("it has no scenarios".into())
    } else if ran.len() < expected {
        Some(format!("{} of its {} ran", ran.len(), text::count(expected, "scenario")))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn feature(text: &str) -> Feature {
        Feature::read("features/a.feature".into(), text.as_bytes())
    }

    #[test]
    fn only_the_features_own_tag_makes_it_done() {
        for (text, is_done) in [
            ("@status-done\nFeature: A", true),
            ("\u{feff}# note\r\n@fast @status-done\r\n\r\nFeature: A\r\n", true),
            ("# language: de\n@status-done\nFunktionalität: A\n", true),
            ("@status-done @status-todo\nFeature: A\n", false),
            ("# @status-done\nFeature: A\n", false),
            ("Feature: A\n  @status-done\n  Scenario: B\n    Given c\n", false),
        ] {
            let feature = feature(text);
            assert_eq!((feature.is_done, &*feature.name), (is_done, "A"), "{text}");
        }
    }

    #[test]
    fn every_row_of_an_outline_must_have_run_by_cucumbers_report() {
        let done = [feature(
            "@status-done\nFeature: A\n Scenario Outline: B\n  Given <c>\n  Examples:\n  | c |\n  | 1 |\n  | 2 |\n",
        )];
        let check = |rows: usize| {
            let row = json!({"type": "scenario", "steps": [{"result": {"status": "passed"}}]});
            let report = json!([{"uri": "features/a.feature", "elements": vec![row; rows]}]);
            violations(&done, report.to_string().as_bytes(), str::to_owned)
        };
        assert_eq!(check(2), [""; 0]);
        assert_eq!(
            check(1),
            ["features/a.feature is tagged @status-done, but 1 of its 2 scenarios ran."]
        );
    }
}

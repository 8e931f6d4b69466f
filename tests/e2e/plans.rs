//! `--until plan`, `--until prd` and `ralphbox plan`.

use serde_json::json;

use crate::support::{Project, TOOLS, assert_has, steps};

const PLAN: &str = "IMPLEMENTATION_PLAN.md";
const TICK: &str = r"sed -i '0,/\[ \]/s//[x]/' IMPLEMENTATION_PLAN.md";

fn subjects(project: &Project) -> String {
    project.git(&format!("log --reverse --format=%s main..ralphbox/{}", project.run_id()))
}

#[test]
fn a_prompt_that_names_the_plan_runs_until_its_boxes_are_ticked_and_then_no_more() {
    let project = Project::new();
    let plan = "\u{feff}# Plan\r\n\r\n1. [X] Start\r\n2. [ ] Add a parser\r\n   * [ ] Test it\r\n\r\n```\r\n- [ ] An example\r\n```\r\n";
    project.commit(&[("PROMPT.md", "Follow @IMPLEMENTATION_PLAN.md."), (PLAN, plan)]);
    let ran = project.agent(&steps(&[&format!("{TICK}; DONE")]), &["--apply"]).exits(0);
    assert_eq!(ran.says("Plan: 1 of 3 done").says("Plan: 2 of 3 done").json()["iterations"], 2);
    assert_eq!(subjects(&project), "Add a parser\nTest it");

    let again = project.agent("exit 1", &[]).exits(0).says("3 of 3 are done already").json();
    assert_eq!(again["iterations"], 0);
}

#[test]
fn a_plan_is_not_finished_by_being_missing_emptied_or_cut_short() {
    let project = Project::new();
    let agent = steps(&[
        "echo 1 >a.txt",
        &format!("printf -- '- [x] Easy\\n- [ ] Hard\\n' >{PLAN}"),
        &format!(": >{PLAN}"),
        &format!("printf -- '- [x] Easy\\n- [ ] Hard\\n- [ ] Harder\\n' >{PLAN}"),
        &format!("printf -- '- [x] Easy\\n- [x] Hard\\n' >{PLAN}"),
        "true",
    ]);
    let ran = project.agent(&agent, &["--until", "plan"]).exits(0);
    assert_eq!(
        ran.says("an open item vanished: Harder").never_says("item vanished: Hard\n").json()["iterations"],
        6
    );
    assert_has(&project.log("2-prompt.md"), "IMPLEMENTATION_PLAN.md is missing or has no items");
    assert_has(
        &project.log("4-prompt.md"),
        "are gone. Put back each that is still to do; the user is told of the rest.\n- Hard",
    );
    assert_has(&project.log("6-prompt.md"), "- Harder");
}

#[test]
fn stories_need_no_prompt_and_a_broken_file_goes_back_to_the_agent() {
    let project = Project::new();
    let story = |id, passes| json!({"id": id, "title": "Tell it", "priority": 1, "passes": passes});
    project.git("rm -q PROMPT.md");
    project.commit(&[(
        "prd.json",
        &json!({"userStories": [story("US-1", true), story("US-2", false)]}).to_string(),
    )]);
    let agent =
        steps(&["echo , >>prd.json; sed -i s/false/true/ prd.json", "sed -i 's/,$//' prd.json"]);
    project
        .agent(&agent, &["--until", "prd", "--check", "python3 -m json.tool prd.json"])
        .exits(0)
        .says("2 of 2 are done");
    assert_has(&project.log("1-prompt.md"), "lowest `priority`");
    assert_has(&project.log("2-prompt.md"), "prd.json: trailing characters at line 1");
    assert_eq!(subjects(&project), "US-2 Tell it");
}

#[test]
fn a_list_that_the_run_could_not_go_by_is_refused_before_any_spend() {
    let project = Project::new();
    project.write("prd.json", "{\n\"userStories\": [}");
    project.write("cache/plan.md", "- [ ] Unseen");
    project.agent("true", &["--until", "prd"]).refuses(2, "prd.json: expected value at line 2");
    project.agent("true", &["--until", "plan:cache/plan.md"]).refuses(2, "is ignored");
    project.agent("true", &["--until", "plan:../plan.md"]).refuses(2, "not inside the project");
    project.agent("true", &["--until", "plam"]).refuses(2, "did you mean `plan`?");
    assert!(project.run_folders().is_empty());
}

#[test]
fn planning_writes_the_plan_and_may_change_nothing_else() {
    let project = Project::new();
    project.ralphbox(&["plan", "--agent-command", "true"]).refuses(2, "nothing in specs/");
    project.git("rm -q PROMPT.md");
    project
        .ralphbox(&["init", "--template", "plan", "--check", "false"])
        .exits(0)
        .says("Wrote specs/topic.md");
    let agent = steps(&[&format!("echo '- [ ] Build it' >{PLAN}; echo built >a.txt"), "true"]);
    let ran = project.ralphbox(&["plan", "--image", TOOLS, "--agent-command", &agent, "--apply"]);
    ran.exits(0)
        .says("Refused a.txt: planning may change only IMPLEMENTATION_PLAN.md")
        .says("the plan is written");
    assert_eq!([project.read(PLAN), project.read("a.txt")], ["- [ ] Build it\n", "one\n"]);
    assert_has(&project.log("1-prompt.md"), "Build nothing");
    project.ralphbox(&["run", "--dry-run"]).exits(0).says("every box in IMPLEMENTATION_PLAN.md");
}

#[test]
fn a_plan_that_the_agent_writes_is_kept_even_if_it_is_ignored() {
    let project = Project::new();
    let agent = "mkdir cache; echo '- [x] Done' >cache/plan.md";
    project.agent(agent, &["--until", "plan:cache/plan.md", "--max-iterations", "1"]).exits(0);
    assert_eq!(project.landed("cache/plan.md"), "- [x] Done");
}

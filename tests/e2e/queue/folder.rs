//! A folder of Markdown files, which needs no account.

use super::team::Team;

#[test]
fn files_become_branches_and_are_complete_once_merged() {
    let team = Team::new();
    let project = &team.project;
    project.commit(&[
        ("tasks/README.md", "Not a task."),
        ("tasks/first.md", "\u{feff}# The first\r\n\r\nRUN echo 1 >one\r\n"),
        ("tasks/Then this.md", "---\ndepends-on: first\n---\nRUN cp one two"),
        ("tasks/draft.md", "---\nstatus: draft\n---\nRUN touch draft"),
    ]);
    let once = || team.once("dir:tasks", &[]).exits(0);
    once().says("Ready for review: branch ralphbox/first").says("`status`: draft.md");
    project.ralphbox(&["queue", "status", "first"]).exits(0).says("in review");
    assert_eq!(
        (project.branches(), project.git("status --short")),
        ("main\nralphbox/first".into(), String::new())
    );

    team.lose_state();
    once();
    assert!(project.run_folders().is_empty());

    project.commit(&[("tasks/first.md", "# The first\n\nRUN echo 2 >>one\n")]);
    project.git("worktree add -q ../reading ralphbox/first");
    team.once("dir:tasks", &[]).exits(1).says("waits until you switch");
    assert!(project.run_folders().is_empty());
    project.git("worktree remove ../reading");
    once();
    assert_eq!(project.git("show ralphbox/first:one"), "1\n2");

    project.sh("git merge -q --squash ralphbox/first; git commit -q --no-edit");
    once().says("[first.md] complete");
    let branch = team.history("Then this.md")["branch"].as_str().unwrap().to_owned();
    assert_eq!(project.git(&format!("show {branch}:two")), "1\n2");
    assert!(team.github.server.seen().is_empty());
    assert_eq!(team.remote("branch --format='%(refname:short)'"), "main");
}

#[test]
fn status_lists_the_tasks_that_wait_until_they_no_longer_do() {
    let team = Team::new();
    let project = &team.project;
    project.commit(&[
        ("tasks/a.md", "# First\nRUN touch a; sleep 100"),
        ("tasks/b.md", "# Second\nRUN touch b"),
        ("tasks/c.md", "---\ndepends-on: a\n---\n# Third"),
        ("tasks/d.md", "---\ndepends-on: draft\n---\n# Fourth"),
        ("tasks/draft.md", "---\nstatus: draft\n---\n# Draft"),
    ]);
    let status = || project.ralphbox(&["queue", "status"]).exits(0);
    let running = team.spawn("dir:tasks", &[]).after("[a.md] run").after("[d.md] to do");
    status()
        .says("a.md  in progress  First")
        .says("b.md  to do  Second\n  It waits for its turn.")
        .says("c.md  to do  Third\n  It waits for a.md.");
    running.signal("INT").finish().exits(130);

    project.sh("rm tasks/a.md tasks/c.md");
    team.once("dir:tasks", &[]).exits(0);
    status()
        .says("b.md  in review")
        .says("c.md  elsewhere")
        .says("d.md  to do  Fourth\n  It waits for draft.md.");
    team.once("dir:tasks", &["--json"]).exits(0).never_says("settled");
}

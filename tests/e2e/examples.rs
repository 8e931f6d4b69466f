//! Each folder of `examples/`, with the real Claude Code and its scripted replies.

use std::path::Path;

use crate::support::model::write_exchanges;
use crate::support::tmux::Tmux;
use crate::support::{Project, assert_has, build_image, programs};

/// Returns the project, which has no key, and the command that runs the example.
fn example(name: &str) -> (Project, String) {
    build_image("claude");
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name);
    let mut project = Project::without_repository();
    let replies = project.home().join("replies");
    write_exchanges(
        &serde_json::from_str(&fs_err::read_to_string(folder.join("replies.json")).unwrap())
            .unwrap(),
        &replies,
    );
    let built = Path::new(env!("CARGO_BIN_EXE_ralphbox")).parent().unwrap();
    project.env = vec![
        ("PATH".into(), format!("{}:{}", built.display(), programs::path())),
        ("RALPHBOX_REPLIES".into(), replies.display().to_string()),
    ];
    project.sh(&format!("cp -R '{}/project/.' .; git init -q -b main; git config user.name Tester; git config user.email tester@localhost", folder.display()));
    project.commit(&[]);
    (project, format!("sh '{}/run.sh'", folder.display()))
}

#[test]
fn plan() {
    let (project, command) = example("plan");
    assert_has(&project.sh(&command), "2 of 2 are done and the checks pass");
    assert_has(&project.landed("slug.py"), "unicodedata");
}

/// Its setup installs behave from PyPI.
#[test]
fn bdd() {
    let (project, command) = example("bdd");
    assert_has(&project.sh(&command), "1 of 1 are done and the checks pass");
    assert_has(&project.log("2-clean-check-2.log"), "2 scenarios passed");
}

#[test]
fn interactive() {
    let (project, command) = example("interactive");
    let tmux = Tmux::run(&project, &command);
    tmux.shows(&["The spelling is mended"]);
    tmux.press("/exit").shows(&["/exit"]);
    tmux.press("Enter").exits(0);
    assert_eq!(project.landed("greeting.txt"), "Hello");
    assert_eq!(project.events("connection"), [""; 0]);
}

#[test]
fn research() {
    let (project, command) = example("research");
    assert_has(&project.sh(&command), "5 iterations");
    assert_has(&project.read("report/REPORT.md"), "## Sources");
}

//! Files under git's filters, with the real git-crypt and git-lfs.

use crate::support::{DONE, Project, steps};

fn with_git_crypt() -> Project {
    let project = Project::new();
    project.sh("git-crypt init");
    project.commit(&[
        (".gitattributes", "secrets/** filter=git-crypt\n"),
        ("secrets/old", "OLD SECRET\n"),
    ]);
    project
}

#[test]
fn a_new_file_lands_encrypted_a_moved_one_is_not_encrypted_twice_and_none_is_decrypted() {
    let project = with_git_crypt();
    let agent = steps(&[
        "echo NEW SECRET >secrets/new; mv secrets/old secrets/moved",
        "git diff --quiet HEAD && echo two >a.txt; DONE",
    ]);
    project
        .agent(&agent, &["--check", "! grep -r 'OLD SECRE[T]' secrets", "--branch", "result"])
        .exits(0)
        .says("the checked-out form of secrets/old stays out");
    assert!(!project.git("cat-file --batch-all-objects --batch").contains("SECRET"));
    project.git("checkout -q result");
    assert_eq!(
        project.sh("cat secrets/new secrets/moved a.txt; git status -s"),
        "NEW SECRET\nOLD SECRET\ntwo"
    );
}

#[test]
fn in_a_locked_checkout_the_file_is_held_until_it_is_unlocked() {
    let project = with_git_crypt();
    project.sh("git-crypt export-key ../key; git-crypt lock");
    let agent = format!("echo NEW SECRET >secrets/new; {DONE}");
    project
        .agent(&agent, &[])
        .exits(5)
        .says("secrets/new cannot land: git's filter `git-crypt` is not set up");
    assert_eq!(project.branches(), "main");
    project.sh("git-crypt unlock ../key");
    project.ralphbox(&["resume", "--apply"]).exits(0);
    assert!(project.landed("secrets/new").starts_with("\0GITCRYPT"));
    assert_eq!(project.read("secrets/new"), "NEW SECRET\n");
}

#[test]
fn a_filter_that_fails_lets_nothing_land_and_the_agent_cannot_take_one_away() {
    let project = with_git_crypt();
    let agent = format!("echo '* -filter' >secrets/.gitattributes; {DONE}");
    project.agent(&agent, &[]).exits(5).says("it takes git's filter `git-crypt` from secrets/old");

    project.git("config filter.git-crypt.clean 'case %f in */new) echo no key >&2; exit 1;; *) git-crypt clean;; esac'");
    project.agent(&format!("touch secrets/new; {DONE}"), &[]).exits(5).says("no key");
    assert_eq!(project.branches(), "main");
}

#[test]
fn lfs_files_land_as_git_lfs_would_store_them_and_checks_see_their_contents() {
    let project = Project::new();
    project.git("lfs install --local");
    project.commit(&[(".gitattributes", "*.bin filter=lfs -text\n"), ("data.bin", "small\n")]);
    let agent = steps(&[
        "echo rejected >data.bin",
        "seq 100000 >data.bin; echo '*.png filter=lfs' >>.gitattributes; echo picture >new.png; touch empty.bin",
        "git diff --quiet HEAD && echo two >a.txt; DONE",
    ]);
    let check = "grep -q 100000 data.bin && grep picture new.png";
    project.agent(&agent, &["--check", check, "--branch", "result"]).exits(0);
    assert_eq!(project.sh("! grep -r rejected .git/lfs"), "");
    project.ralphbox(&["verify", "result"]).exits(0);
    project.git("checkout -q result");
    project.git("lfs fsck");
    assert_eq!(
        project.sh(
            "seq 100000 | cmp - data.bin; cat new.png a.txt; git add --renormalize .; git status -s"
        ),
        "picture\ntwo"
    );
}

#[test]
fn apply_brings_lfs_contents_along() {
    let project = Project::new();
    project.git("lfs install --local");
    project.commit(&[(".gitattributes", "*.bin filter=lfs -text\n")]);
    project.agent("echo contents >new.bin", &["--max-iterations", "1"]).exits(3);
    project.ralphbox(&["apply", "--partial"]).exits(0);
    assert_eq!(project.read("new.bin"), "contents\n");
}

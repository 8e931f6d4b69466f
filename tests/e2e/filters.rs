//! Files under git's filters, with the real git-crypt and git-lfs.

use crate::support::{DONE, Project, assert_has, steps};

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
        "git diff --quiet HEAD && git reset -q --hard && grep -q -e NEW -e 100000 -r secrets data.bin && echo two >a.txt; DONE",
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
fn a_filter_that_fails_lets_nothing_land() {
    let project = with_git_crypt();
    let clean = "case %f in */new) echo no key >&2; exit 1;; *) git-crypt clean;; esac";
    project.git(&format!("config filter.git-crypt.clean '{clean}'"));
    project.agent(&format!("touch secrets/new; {DONE}"), &[]).exits(5).says("no key");
    assert_eq!(project.branches(), "main");
}

#[test]
fn the_agent_can_neither_take_a_filter_away_nor_corrupt_an_encrypted_file() {
    let project = with_git_crypt();
    let agent = steps(&[
        "echo '* text=auto' >.gitattributes",
        "mkdir secrets/in; echo '* -filter' >secrets/in/.gitattributes; echo NEW SECRET >secrets/in/new",
        "git mv secrets/old moved",
        "git show HEAD:.gitattributes >.gitattributes; DONE",
    ]);
    project
        .agent(&agent, &["--branch", "result"])
        .exits(0)
        .says("Refused moved: the sandbox has secrets/old only as");
    assert_eq!(project.passed(), [false, false, false, true]);
    assert_has(&project.log("1-prompt.md"), "git's filter git-crypt");
    assert_eq!(project.git("diff --name-only main result"), "secrets/in/new");
    assert!(!project.git("cat-file --batch-all-objects --batch").contains("SECRET"));

    let append = format!("echo more >>secrets/old; {DONE}");
    project.agent(&append, &[]).exits(5).says("Refused secrets/old");
}

#[test]
fn a_new_rule_cleans_the_files_that_are_there_already() {
    let project = with_git_crypt();
    project.git("lfs install --local");
    let agent = steps(&[
        "echo key >my.key",
        "printf '*.key filter=git-crypt\\n*.txt filter=lfs\\n' >>.gitattributes",
        "touch other; DONE",
    ]);
    project.agent(&agent, &["--check", "grep one a.txt", "--branch", "result"]).exits(0);
    project.git("checkout -q result");
    assert_eq!(project.sh("cat my.key a.txt; git add --renormalize .; git status -s"), "key\none");
}

#[test]
fn lfs_files_land_as_git_lfs_would_store_them_and_checks_see_their_contents() {
    let project = Project::new();
    project.git("lfs install --local");
    project.commit(&[(".gitattributes", "*.bin filter=lfs -text\n"), ("data.bin", "small\n")]);
    let agent = steps(&[
        "echo rejected >data.bin",
        "seq 100000 >data.bin; echo '*.png filter=lfs' >>.gitattributes; echo picture >new.png; touch empty.bin",
        "git diff --quiet HEAD && git reset -q --hard && grep -q -e NEW -e 100000 -r secrets data.bin && echo two >a.txt; DONE",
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

#[test]
fn rules_after_a_byte_order_mark_or_for_no_file_yet_give_what_git_add_gives() {
    let project = Project::new();
    project.sh("git-crypt init");
    project.commit(&[
        (".gitattributes", "\u{feff}*.key filter=git-crypt\r\n"),
        ("sub/.gitattributes", "\u{feff}*.csv text eol=lf\n"),
    ]);
    let write = r"echo hunter2 >a.key; printf 'a\r\n' >sub/t.csv";
    project.agent(&format!("{write}; {DONE}"), &["--branch", "result", "--apply"]).exits(0);
    assert_eq!(project.read("a.key"), "hunter2\n");
    assert!(project.git("show result:a.key").starts_with("\0GITCRYPT"));
    let added = project.sh(&format!("{write}; git add a.key sub; git write-tree"));
    assert_eq!(project.git("rev-parse result^{tree}"), added);
}

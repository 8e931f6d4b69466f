//! The report of a long and talkative run: writing it, and opening it in Chromium.

#[allow(dead_code)]
#[path = "../../tests/e2e/support/browser.rs"]
mod browser;

use crate::support::{DONE, Project};
use crate::{compare, run, time};

pub fn measure() {
    // Each iteration says and changes more than its share of the page, and every third one fails.
    let agent = format!(
        "seq -f 'The agent says something about <step> %g of its work' 1000
        for file in a b c d; do seq -f \"let $file%g = compute(&input, $RALPHBOX_ITERATION);\" 200 >$file$RALPHBOX_ITERATION; done
        echo $((RALPHBOX_ITERATION % 3)) >a.txt; [ $RALPHBOX_ITERATION != 100 ] || {DONE}"
    );
    let project = Project::new();
    project.agent(&agent, &["--check", "seq -f 'error: case %g' 500; ! grep 0 a.txt"]).exits(0);
    let (page, limit) = (project.home().join("report.html"), ("the limit", 2000.0));
    let write =
        || run(project.command(env!("CARGO_BIN_EXE_ralphbox")).args(["report", "-o"]).arg(&page));
    let (writing, logs) = (
        time(5, write),
        time(5, || run(project.command(env!("CARGO_BIN_EXE_ralphbox")).arg("logs"))),
    );
    compare("Writing the report of 100 iterations", writing, ("`logs`", logs), "ms", None);

    let megabytes = page.metadata().unwrap().len() as f64 / 1e6;
    let mut browser = browser::Browser::start();
    let open = time(5, || browser.open(&page, 1200, "light"));
    assert_eq!(browser.eval("document.querySelectorAll('.strip a').length"), 100);
    compare(&format!("Opening it ({megabytes:.1} MB) in Chromium"), open, limit, "ms", Some(1.0));
}

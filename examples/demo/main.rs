//! `make demo`: one of the examples, on a copy of its project. Only the model's replies are scripted.
#![allow(clippy::print_stdout)]

#[allow(dead_code)]
#[path = "../../tests/e2e/support/model.rs"]
mod model;
#[allow(dead_code)]
#[path = "../../tests/e2e/support/server.rs"]
mod server;

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

const SCRIPT: &str = r#"
cp -R "$EXAMPLE/project" project && cd project
git init --quiet --initial-branch=main
git config user.name demo && git config user.email demo@localhost
git add --all && git commit --quiet --message 'Start the project'
echo; sed 1d "$EXAMPLE/run.sh"; echo
sh "$EXAMPLE/run.sh" "$@"
git --no-pager log --patch --decorate --branches='ralphbox/*' ^main
"#;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().unwrap_or("demo".into());
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name);
    let replies = serde_json::from_str(&fs_err::read_to_string(example.join("replies.json"))?)?;
    let built = std::env::current_exe()?.ancestors().nth(2).context("no build folder")?.to_owned();
    let scratch = tempfile::Builder::new().prefix("ralphbox-demo-").tempdir()?.keep();
    model::write_exchanges(&replies, &scratch.join("replies"));
    println!(
        "\nClaude Code, the sandbox and the checks are real. The model's replies are played back, as in"
    );
    println!("`ralphbox replay`, so no key is needed.");

    // Your own keys and settings play no part.
    let needed = |name: &str| {
        ["TERM", "LANG"].contains(&name)
            || name.starts_with("DOCKER_")
            || name.starts_with("SSL_")
            || name.to_lowercase().ends_with("_proxy")
    };
    let mut shell = Command::new("sh");
    shell.env_clear().envs(std::env::vars().filter(|(name, _)| needed(name)));
    if let (None, Some(home)) = (std::env::var_os("DOCKER_CONFIG"), std::env::home_dir()) {
        shell.env("DOCKER_CONFIG", home.join(".docker"));
    }
    shell.env("PATH", format!("{}:{}", built.display(), std::env::var("PATH")?));
    shell.envs([
        ("HOME", &scratch),
        ("EXAMPLE", &example),
        ("RALPHBOX_REPLIES", &scratch.join("replies")),
    ]);
    ensure!(
        shell
            .current_dir(&scratch)
            .args(["-ec", SCRIPT, "demo"])
            .args(arguments)
            .status()?
            .success(),
        "the example failed"
    );
    println!(
        "\nThe project is in {0}/project. To use the commands above there, set HOME={0}.",
        scratch.display()
    );
    Ok(())
}

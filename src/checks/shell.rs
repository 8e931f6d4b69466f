//! Rewrites a check so that a failing line or pipeline fails it, in any POSIX shell.
//!
//! `set -e` would miss a failing `a && b` or `! a` before the last line. `pipefail` is not in every
//! shell, and would make `! build | grep -q warning` pass when the build fails.

use brush_parser::ast::{
    AndOrList, Command, CommandPrefixOrSuffixItem, CompoundCommand, CompoundList, CompoundListItem,
    IoRedirect, Pipeline, PipelineOperator, RedirectList, SeparatorOperator, SimpleCommand,
};
use brush_parser::{Parser, ParserOptions, unquote_str};

use crate::text::is_among;

/// Programs that only pass their input on, so that their status says nothing about the check.
const FILTERS: &str =
    "cat column cut expand fmt fold head less more nl sed sort tac tail tee tr ts uniq wc";
/// Filters that may stop reading, which would kill the command before it has a result.
const MAY_STOP_EARLY: &str = "head sed";
/// Reads the input that such a filter left. A command that writes 16 MiB more is treated as endless,
/// like `yes`, and its status does not count.
const DRAIN_INPUT: &str = "{ [ $(head -c 16777216 | wc -c) -lt 16777216 ] || echo endless >&8; }";
/// Exits with the source's status if that failed, and otherwise with the filters'.
const COMBINE_STATUSES: &str = "( s=1 f=1 e=; while read -r who status; do \
    case $who in source) s=$status ;; filters) f=$status ;; endless) e=1 ;; esac; done; \
    [ -n \"$e\" ] || [ $s = 0 ] || exit $s; exit $f )";

/// Rewrites a check so that any failure in it counts. Returns `None` if it does not parse.
pub fn strict(check: &str) -> Option<String> {
    let lines = parse(check)?;
    if lines.0.iter().any(turns_errors_off) || is_plain(&lines) {
        return Some(check.to_owned());
    }
    let mut printer = StrictPrinter::default();
    printer.list(&lines, OnFailure::Exits);
    Some(printer.text)
}

/// Whether its author has said what counts as a failure, with `set +e` or with `||`.
pub fn handles_failure(check: &str) -> bool {
    let has_fallback =
        |item: &CompoundListItem| item.0.iter().any(|(operator, _)| is_or(&operator));
    parse(check).is_some_and(|lines| {
        lines.0.iter().any(|item| turns_errors_off(item) || has_fallback(item))
    })
}

fn parse(check: &str) -> Option<CompoundList> {
    let program = Parser::new(check.as_bytes(), &ParserOptions::default()).parse_program().ok()?;
    Some(CompoundList(program.complete_commands.into_iter().flat_map(|list| list.0).collect()))
}

/// What a failing command in a list does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OnFailure {
    Exits,
    Returns,
    /// The author tests the status, as in `if`, `!` or `||`.
    IsExpected,
}

/// Prints a parsed script, and adds a test of the status after each command.
#[derive(Default)]
struct StrictPrinter {
    text: String,
    /// The bodies of here-documents, which follow the end of their line.
    documents: String,
}

impl StrictPrinter {
    fn push(&mut self, text: &str) {
        self.text.push_str(text);
    }

    fn end_line(&mut self) {
        self.text.push('\n');
        self.text.push_str(&std::mem::take(&mut self.documents));
    }

    fn list(&mut self, list: &CompoundList, failure: OnFailure) {
        for (index, CompoundListItem(chain, separator)) in list.0.iter().enumerate() {
            let is_background = matches!(separator, SeparatorOperator::Async);
            let is_tested = list.0.get(index + 1).is_some_and(tests_last_status);
            let is_expected = is_background || is_tested || conditional_exit(chain).is_some();
            let own_failure = if is_expected { OnFailure::IsExpected } else { failure };
            self.chain(chain, own_failure);
            // Not `|| exit`, which would turn off a `set -e` for all that the command runs.
            let test = "; ralphbox_status=$?; [ $ralphbox_status = 0 ] ||";
            match own_failure {
                _ if is_background => self.push(" &"),
                OnFailure::Exits => self.push(&format!("{test} exit $ralphbox_status")),
                OnFailure::Returns => self.push(&format!("{test} return $ralphbox_status")),
                // The false condition must not become the status of the list.
                OnFailure::IsExpected
                    if failure != OnFailure::IsExpected
                        && !is_tested
                        && conditional_exit(chain).is_some_and(reports_failure) =>
                {
                    self.push("; :")
                }
                OnFailure::IsExpected => {}
            }
            self.end_line();
        }
    }

    fn chain(&mut self, chain: &AndOrList, failure: OnFailure) {
        for (index, (operator, pipeline)) in chain.iter().enumerate() {
            if index > 0 {
                self.push(if is_or(&operator) { " || " } else { " && " });
            }
            let has_fallback = chain.iter().skip(index + 1).any(|(operator, _)| is_or(&operator));
            let is_expected = has_fallback || pipeline.bang;
            self.pipeline(pipeline, if is_expected { OnFailure::IsExpected } else { failure });
        }
    }

    fn pipeline(&mut self, pipeline: &Pipeline, failure: OnFailure) {
        if pipeline.bang {
            self.push("! ");
        }
        let timed = pipeline.timed.as_ref().map(|time| format!("{time} ")).unwrap_or_default();
        let (source, filters) = split_off_filters(&pipeline.seq);
        if filters.is_empty() {
            self.push(&timed);
            return self.stages(source, failure);
        }
        // Both statuses go to the last subshell through descriptor 8, and the output around it through 9.
        self.push("{ { { ( ");
        self.push(&timed);
        self.stages(source, failure);
        self.push(" ) 8>&- 9>&-; echo source $? >&8; } | { ");
        for (index, filter) in filters.iter().enumerate() {
            self.push(if index == 0 { "{ " } else { " | { " });
            self.command(filter, failure);
            if calls_any(filter, MAY_STOP_EARLY) {
                self.push(&format!(" && {DRAIN_INPUT}"));
            }
            self.push("; }");
        }
        self.push(&format!(
            "; }} >&9 9>&-; echo filters $? >&8; }} 8>&1 | {COMBINE_STATUSES}; }} 9>&1"
        ));
    }

    fn stages(&mut self, stages: &[Command], failure: OnFailure) {
        for (index, stage) in stages.iter().enumerate() {
            if index > 0 {
                self.push(" | ");
            }
            let is_last = index + 1 == stages.len();
            self.command(stage, if is_last { failure } else { OnFailure::IsExpected });
        }
    }

    fn command(&mut self, command: &Command, failure: OnFailure) {
        match command {
            Command::Simple(simple) => self.simple(simple),
            Command::Compound(compound, redirects) => {
                self.compound(compound, failure);
                self.redirects(redirects.as_ref());
            }
            Command::Function(function) => {
                self.push(&format!("{}() ", function.fname));
                self.compound(&function.body.0, OnFailure::Returns);
                self.redirects(function.body.1.as_ref());
            }
            Command::ExtendedTest(test, redirects) => {
                self.push(&format!("[[ {test} ]]"));
                self.redirects(redirects.as_ref());
            }
        }
    }

    fn simple(&mut self, command: &SimpleCommand) {
        command.prefix.iter().flat_map(|items| &items.0).for_each(|item| self.item(item));
        if let Some(name) = &command.word_or_name {
            self.push(&format!(" {name}"));
        }
        command.suffix.iter().flat_map(|items| &items.0).for_each(|item| self.item(item));
    }

    fn item(&mut self, item: &CommandPrefixOrSuffixItem) {
        match item {
            CommandPrefixOrSuffixItem::IoRedirect(redirect) => self.redirect(redirect),
            CommandPrefixOrSuffixItem::AssignmentWord(_, word) => self.push(&format!(" {word}")),
            other => self.push(&format!(" {other}")),
        }
    }

    fn redirects(&mut self, redirects: Option<&RedirectList>) {
        redirects.iter().flat_map(|list| &list.0).for_each(|redirect| self.redirect(redirect));
    }

    fn redirect(&mut self, redirect: &IoRedirect) {
        let IoRedirect::HereDocument(descriptor, document) = redirect else {
            return self.push(&format!(" {redirect}"));
        };
        let descriptor = descriptor.map(|number| number.to_string()).unwrap_or_default();
        let dash = if document.remove_tabs { "-" } else { "" };
        self.push(&format!(" {descriptor}<<{dash}{}", document.here_end));
        self.documents += &format!("{}{}\n", document.doc, unquote_str(&document.here_end.value));
    }

    fn compound(&mut self, compound: &CompoundCommand, failure: OnFailure) {
        match compound {
            CompoundCommand::BraceGroup(group) => self.block("{ ", &group.list, "}", failure),
            CompoundCommand::Subshell(subshell) => self.block("( ", &subshell.list, ")", failure),
            CompoundCommand::ForClause(clause) => {
                self.push(&format!("for {}", clause.variable_name));
                if let Some(values) = &clause.values {
                    self.push(" in");
                    values.iter().for_each(|value| self.push(&format!(" {value}")));
                }
                self.block("; do ", &clause.body.list, "done", failure);
            }
            CompoundCommand::WhileClause(clause) | CompoundCommand::UntilClause(clause) => {
                let is_while = matches!(compound, CompoundCommand::WhileClause(_));
                self.push(if is_while { "while " } else { "until " });
                self.list(&clause.0, OnFailure::IsExpected);
                self.block("do ", &clause.1.list, "done", failure);
            }
            CompoundCommand::IfClause(clause) => {
                self.block("if ", &clause.condition, "then ", OnFailure::IsExpected);
                self.list(&clause.then, failure);
                for branch in clause.elses.iter().flatten() {
                    match &branch.condition {
                        Some(condition) => {
                            self.block("elif ", condition, "then ", OnFailure::IsExpected)
                        }
                        None => self.push("else "),
                    }
                    self.list(&branch.body, failure);
                }
                self.push("fi");
            }
            CompoundCommand::CaseClause(clause) => {
                self.push(&format!("case {} in ", clause.value));
                for case in &clause.cases {
                    let patterns: Vec<&str> =
                        case.patterns.iter().map(|word| &*word.value).collect();
                    self.push(&format!("({}) ", patterns.join("|")));
                    case.cmd.iter().for_each(|list| self.list(list, failure));
                    self.push(&format!("{} ", case.post_action));
                }
                self.push("esac");
            }
            not_posix => self.push(&not_posix.to_string()),
        }
    }

    fn block(&mut self, opening: &str, list: &CompoundList, closing: &str, failure: OnFailure) {
        self.push(opening);
        self.list(list, failure);
        self.push(closing);
    }
}

/// Whether a script needs no rewriting, because the shell already gives it the right status.
fn is_plain(list: &CompoundList) -> bool {
    let is_plain = |pipeline: &Pipeline| {
        split_off_filters(&pipeline.seq).1.is_empty()
            && pipeline.seq.iter().all(|stage| matches!(stage, Command::Simple(_)))
    };
    list.0.len() <= 1
        && list.0.iter().flat_map(|item| &item.0).all(|(_, pipeline)| is_plain(pipeline))
}

/// Splits a pipeline into the stages that decide its status, and the filters after them.
fn split_off_filters(stages: &[Command]) -> (&[Command], &[Command]) {
    let filters = stages.iter().skip(1).rev().take_while(|stage| calls_any(stage, FILTERS)).count();
    stages.split_at(stages.len() - filters)
}

/// Whether it is a call of one of these programs.
fn calls_any(command: &Command, programs: &str) -> bool {
    let Command::Simple(SimpleCommand { word_or_name: Some(word), .. }) = command else {
        return false;
    };
    is_among(programs, unquote_str(&word.value).rsplit('/').next().unwrap_or_default())
}

fn is_or(operator: &PipelineOperator) -> bool {
    matches!(operator, PipelineOperator::Or)
}

/// Whether a command is `set +e`, in any spelling.
fn turns_errors_off(item: &CompoundListItem) -> bool {
    let text = item.0.to_string();
    let turns_off = |word: &str| word.starts_with('+') && word.contains('e');
    text.starts_with("set ") && (text.split(' ').any(turns_off) || text.contains("+o errexit"))
}

/// The last command of a chain like `condition && exit 1`, whose condition is expected to be false.
fn conditional_exit(chain: &AndOrList) -> Option<&Command> {
    fn last_command(chain: &AndOrList) -> Option<&Command> {
        match chain.iter().last()?.1.seq.last()? {
            Command::Compound(CompoundCommand::BraceGroup(group), _) => {
                last_command(&group.list.0.last()?.0)
            }
            command => Some(command),
        }
    }
    if chain.additional.is_empty() {
        return None;
    }
    last_command(chain).filter(|command| calls_any(command, "exit break continue return"))
}

/// Whether a conditional exit has a failing status. If not, as in `make && break` or `make && exit 0`,
/// then a false condition is the failure.
fn reports_failure(exit: &Command) -> bool {
    let text = exit.to_string();
    calls_any(exit, "exit return") && text.split(' ').nth(1).is_some_and(|status| status != "0")
}

/// Whether a command begins by testing or saving `$?`. Printing it does not count.
fn tests_last_status(item: &CompoundListItem) -> bool {
    match item.0.first.seq.first() {
        Some(Command::Compound(CompoundCommand::IfClause(clause), _)) => {
            clause.condition.0.first().is_some_and(tests_last_status)
        }
        Some(Command::Compound(CompoundCommand::CaseClause(clause), _)) => {
            clause.value.value.contains("$?")
        }
        Some(command @ (Command::Simple(_) | Command::ExtendedTest(..))) => {
            let text = command.to_string();
            let mut unquoted = text.split('\'').step_by(2);
            !calls_any(command, "echo printf") && unquoted.any(|part| part.contains("$?"))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The exit code and the output, on which `sh` and `bash` must agree.
    fn run(script: &str) -> (i32, String) {
        let [sh, bash] = ["sh", "bash"].map(|shell| {
            let output = std::process::Command::new(shell).args(["-c", script]).output().unwrap();
            (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
        });
        assert_eq!(sh, bash, "{script}");
        sh
    }

    #[test]
    fn a_failure_is_not_hidden_by_what_follows_it() {
        for (check, code) in [
            ("false\ntrue", 1),
            ("sh -c 'exit 7'; true", 7),
            ("false && true\ntrue", 1),
            ("! true\ntrue", 1),
            ("false; echo \"status $?\"", 1),
            ("for code in 3 0; do sh -c \"exit $code\"; done", 3),
            ("if true; then false; true; fi", 1),
            ("(cd /; false; true) && true", 1),
            ("echo 1 2 | while read -r a; do false; true; done", 1),
            ("false | tail -1", 1),
            ("sh -c 'exit 7' 2>&1 | tee /dev/null | /usr/bin/tail -n 5", 7),
            ("true && false 2>&1 | tail -1", 1),
            ("{ false; true; } | cat", 1),
            ("sh -c 'seq 100000; exit 4' | head -1", 4),
            ("set -e; false | tail -1", 1),
            ("true | tee /no/such/folder", 1),
            ("f() { false | tail -1; }; f", 1),
            ("if false | cat; then true; else exit 9; fi", 9),
            ("sh <<'E' | tail -1\nexit 5\nE\ntrue", 5),
            ("f() { false; true; }; f", 1),
            ("set -e; x=$(sh -c 'exit 3'); true", 3),
            ("set -e; eval 'false; true'; true", 1),
            ("false; trap 'rc=$?; exit $rc' EXIT; true", 1),
            ("for try in 1 2; do false && break; done; true", 1),
            ("true; false && exit 0", 1),
            ("! { echo warning; false; } | grep -q warning", 1),
        ] {
            assert_eq!(run(&strict(check).unwrap()).0, code, "{check}");
        }
    }

    #[test]
    fn a_check_that_passes_as_its_author_meant_does_the_same_as_before() {
        for check in [
            "false || true\necho a",
            "false; test $? = 1; echo a",
            "false; code=$?; echo $code",
            "false; if [ $? = 1 ]; then echo a; elif true; then echo b; else echo c; fi",
            "false; case $? in 0|2) echo a ;; 1) echo b ;; *) ;; esac",
            "false && exit 1\nfalse && { echo a; exit 1; }\necho b",
            "{ false; echo a; false; } || echo b",
            "set +e; false | tail; false; echo a",
            "false & wait; echo a",
            "sh -c 'echo error; exit 1' | grep error | tail -1",
            "! false | grep -q warning; echo a",
            "seq 100000 | head -2; yes | head -1; cat /dev/zero | head -c 3 | wc -c",
            "seq 3 | tail -1 >/dev/null; seq 3 | sort -r | sed 1q",
            "n=0; until [ $n = 2 ]; do n=$((n + 1)); done 2>/dev/null >&2; echo $n \"$(false; echo é)\"",
            "A='x  y' B=\"$HOME\" sh -c 'echo \"$A\"' \\\n  more # why\n\n# note\necho 'a\nb'",
            "cat <<E | tail -1\n$((1 + 1))\nE\ncat <<-'F' && echo b\n\t$a\n\tF\necho c",
            "while read -r a; do echo $a; done <<E\n1\n2\nE",
            "for x in a; do false && exit 1; done; if true; then false && exit 2; fi; echo a",
            "set +eu; false; echo a",
            "(trap '' PIPE; yes) 2>/dev/null | head -c 1",
            "f() { false; }; f || echo a",
            "f() { echo \"$1\"; }\nf a; set -- b c; for x; do echo $x; done",
            "for x in; do echo $x; done; ( (echo a) | cat )",
        ] {
            let before = run(check);
            assert_eq!((before.0, run(&strict(check).unwrap())), (0, before), "{check}");
        }
    }

    #[test]
    fn a_plain_command_reaches_the_shell_as_written() {
        let plain = "cd a && make  test | grep ok";
        assert_eq!((strict(plain).as_deref(), strict("echo 'a")), (Some(plain), None));
    }
}

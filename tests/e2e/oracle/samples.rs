//! Small projects in four languages, each written out from the same few facts.

use std::collections::BTreeMap;

use serde_json::json;

use crate::support::registry::{NPM_TARBALL, go_sum};

pub type Files = BTreeMap<String, String>;

/// How a project stands. Its tests call a core, which may use the package `tiny`, and a helper.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// The core does not compile.
    pub is_garbled: bool,
    /// It compiles, and gives the wrong answer.
    pub is_wrong: bool,
    pub declares_tiny: bool,
    pub uses_tiny: bool,
    /// The number in the helper's name, and in the name that its caller knows.
    pub helper: u32,
    pub called_helper: u32,
    pub lacks_helper: bool,
    /// Goes into the project's own version.
    pub release: u32,
}

pub struct Sample {
    pub files: fn(&Facts) -> Files,
    /// What a developer would run in a fresh clone.
    pub install_and_test: &'static str,
}

impl Facts {
    fn answer(&self) -> u32 {
        if self.is_wrong { 2 } else { 1 }
    }

    fn garbage(&self) -> &str {
        if self.is_garbled { "\n) garbage (\n" } else { "" }
    }

    fn with_helper<const N: usize>(
        &self,
        files: [(&str, String); N],
        helper: (String, &str),
    ) -> Files {
        let helper = (!self.lacks_helper).then(|| (helper.0, helper.1.to_owned()));
        files.into_iter().map(|(path, text)| (path.to_owned(), text)).chain(helper).collect()
    }
}

fn when(condition: bool, text: &str) -> &str {
    if condition { text } else { "" }
}

/// The core is a C extension.
pub const PYTHON: Sample = Sample {
    files: |facts| {
        let manifest = format!(
            "[build-system]\nrequires = ['setuptools']\nbuild-backend = 'setuptools.build_meta'\n\
             [project]\nname = 'app'\nversion = '1.{}'\ndependencies = [{}]\n",
            facts.release,
            when(facts.declares_tiny, "'tiny'")
        );
        let core = format!(
            "#include <Python.h>\nstatic PyModuleDef module = {{PyModuleDef_HEAD_INIT, \"core\"}};\n\
             PyMODINIT_FUNC PyInit_core(void) {{\n  PyObject *core = PyModule_Create(&module);\n  \
             PyModule_AddIntConstant(core, \"ANSWER\", {});\n  return core;\n}}\n{}",
            facts.answer(),
            facts.garbage()
        );
        let setup = "from setuptools import Extension, setup\nsetup(ext_modules=[Extension('app.core', ['src/app/core.c'])])\n";
        let package = format!(
            "{}from .core import ANSWER\nfrom .helper{} import TWO\n",
            when(facts.uses_tiny, "import tiny\n"),
            facts.called_helper
        );
        let test = "import app\ndef test_sum(): assert app.ANSWER + app.TWO == 3\n";
        facts.with_helper(
            [
                ("pyproject.toml", manifest),
                ("setup.py", setup.into()),
                ("src/app/core.c", core),
                ("src/app/__init__.py", package),
                ("tests/test_app.py", test.into()),
            ],
            (format!("src/app/helper{}.py", facts.helper), "TWO = 2\n"),
        )
    },
    install_and_test:
        "python3 -m venv --system-site-packages --without-pip ~/venv; . ~/venv/bin/activate
        python3 -m pip install -q --editable . pytest; python3 -m pytest",
};

/// `prepare` builds an ignored folder, which the tests load.
pub const NODE: Sample = Sample {
    files: |facts| {
        let dependencies = if facts.declares_tiny { json!({"tiny": "^1.0.0"}) } else { json!({}) };
        let own = json!({"name": "app", "version": format!("1.{}.0", facts.release), "dependencies": dependencies});
        let mut manifest = own.clone();
        manifest["scripts"] =
            json!({"prepare": "mkdir -p dist && cp src/* dist", "test": "node --test"});
        let mut lockfile = json!({"name": "app", "lockfileVersion": 3, "packages": {"": own}});
        if facts.declares_tiny {
            lockfile["packages"]["node_modules/tiny"] =
                json!({"version": "1.0.0", "resolved": NPM_TARBALL});
        }
        let core = format!(
            "{}exports.sum = {} + require('./helper{}').TWO\n{}",
            when(facts.uses_tiny, "require('tiny')\n"),
            facts.answer(),
            facts.called_helper,
            facts.garbage()
        );
        let test = "require('node:test')('sum', () => require('assert').equal(require('../dist/core').sum, 3))\n";
        facts.with_helper(
            [
                (".gitignore", "dist/\n".into()),
                ("package.json", manifest.to_string()),
                ("package-lock.json", lockfile.to_string()),
                ("src/core.js", core),
                ("test/sum.js", test.into()),
            ],
            (format!("src/helper{}.js", facts.helper), "exports.TWO = 2\n"),
        )
    },
    install_and_test: "npm ci --no-audit; npm test",
};

/// The core is a member of a workspace, which the top package does not use.
pub const RUST: Sample = Sample {
    files: |facts| {
        let package = |name| {
            format!(
                "[package]\nname = '{name}'\nversion = '1.{}.0'\nedition = '2021'\n",
                facts.release
            )
        };
        let member = package("member")
            + "[lib]\ndoctest = false\n[dependencies]\n"
            + when(facts.declares_tiny, "tiny = '1'\n");
        let core = format!(
            "mod helper{0};\n{1}#[test] fn sum() {{ assert_eq!({2} + helper{0}::TWO, 3); }}\n{3}",
            facts.called_helper,
            when(facts.uses_tiny, "pub use tiny::N;\n"),
            facts.answer(),
            facts.garbage()
        );
        facts.with_helper(
            [
                ("Cargo.toml", package("app") + "[workspace]\nmembers = ['member']\n"),
                ("src/main.rs", "fn main() {}\n#[test] fn runs() { main() }\n".into()),
                ("member/Cargo.toml", member),
                ("member/src/lib.rs", core),
            ],
            (format!("member/src/helper{}.rs", facts.helper), "pub const TWO: u8 = 2;\n"),
        )
    },
    install_and_test: "cargo test --package app --package member",
};

/// The core is a second module of `go.work`, which the first does not use.
pub const GO: Sample = Sample {
    files: |facts| {
        let manifest = "module example.com/member\n\ngo 1.19\n".to_owned()
            + when(facts.declares_tiny, "\nrequire example.com/tiny v1.0.0\n");
        let core = format!(
            "package member\n\nimport helper \"example.com/member/helper{}\"\n{}\nconst Sum = {} + helper.Two\n{}",
            facts.called_helper,
            when(facts.uses_tiny, "import _ \"example.com/tiny\"\n"),
            facts.answer(),
            facts.garbage()
        );
        let test = |package, failure| {
            format!(
                "package {package}\n\nimport \"testing\"\n\nfunc TestIt(t *testing.T) {{ if {failure} {{ t.Fail() }} }}\n"
            )
        };
        facts.with_helper(
            [
                ("go.work", "go 1.19\n\nuse .\nuse ./member\n".into()),
                ("go.mod", format!("module example.com/app // 1.{}\n\ngo 1.19\n", facts.release)),
                ("app_test.go", test("app", "false")),
                ("member/go.mod", manifest),
                ("member/go.sum", when(facts.declares_tiny, &go_sum()).into()),
                ("member/core.go", core),
                ("member/core_test.go", test("member", "Sum != 3")),
            ],
            (
                format!("member/helper{}/helper.go", facts.helper),
                "package helper\n\nconst Two = 2\n",
            ),
        )
    },
    install_and_test: "export GOSUMDB=off; go test ./...; cd member; go test ./...",
};

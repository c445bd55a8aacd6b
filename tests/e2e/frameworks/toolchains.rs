//! A day's work in a project, with no flags, and with the toolchain and its caches in the home directory.

use std::path::{Path, PathBuf};

use super::registries::with_registries;
use super::*;
use crate::isolation::{USERS, User};

struct Language {
    /// Installations on this machine, each with its place in the home directory.
    mounts: Vec<(PathBuf, String)>,
    /// A script that makes the rest of the toolchain and the project.
    set_up: String,
    /// The directory on `PATH`, from the home directory.
    programs: &'static str,
    /// What the user has run in another project. It leaves `greeting` in the real cache.
    earlier: &'static str,
    /// Installs `greeting` and `farewell`, builds and tests.
    work: &'static str,
    /// Part of what that prints.
    passed: &'static str,
    committed: &'static str,
}

impl Language {
    /// The mounts are in a namespace of this command's own, so nothing else in the test can reach the installations.
    async fn run(&self, tollgate: &Tollgate, user: User, flags: &[&str], script: &str) -> Finished {
        let home = tollgate.path("home");
        let mut outer = String::new();
        for (source, place) in &self.mounts {
            let place = home.join(place);
            fs::create_dir_all(if source.is_dir() { &place } else { place.parent().unwrap() }).unwrap();
            if !place.exists() {
                fs::write(&place, "").unwrap();
            }
            outer += &format!("mount --bind -o ro {source:?} {place:?}\n");
        }
        let args = [&["run"], flags, &["--", "bash", "-ec", script]].concat();
        let inner = match user {
            User::Root => tollgate.command(&args),
            User::Ordinary => tollgate.unprivileged(&args),
        };
        outer += &format!("PATH=$HOME/{}:/usr/bin:/bin exec \"$@\"", self.programs);
        let mut command = tollgate.other_command("unshare", &["--mount", "sh", "-ec", &outer, "sh"]);
        command.arg(inner.as_std().get_program()).args(inner.as_std().get_args());
        Process::spawn(command).finish_within(SLOW).await.assert_success()
    }

    async fn installs_builds_tests_and_commits(&self) {
        for user in USERS {
            let config = format!("{CONFIG}\npolicy.presets = 'packages'");
            let (tollgate, registry) = with_registries(Tollgate::new(&config)).await;
            // This Node has the place where it was installed built in, and another user may not read there.
            let tollgate = tollgate.env("OPENSSL_CONF", "/dev/null");
            tollgate.outside(&self.set_up).await;
            tollgate.commit_all().await;
            let earlier = format!("mkdir ~/other; cd ~/other; {}", self.earlier);
            self.run(&tollgate, user, &["--isolation", "off"], &earlier).await;
            let before = state_of_home(&tollgate).await;
            let downloads = |name: &str| {
                let is_archive = |target: &str| target.contains(name) && target.contains("1.0.0");
                registry.requests().iter().filter(|seen| is_archive(&seen.target)).count()
            };
            assert_eq!((downloads("greeting"), downloads("farewell")), (1, 0));

            // The second time, from a clean project, all comes from the caches.
            for _ in 0..2 {
                let script = format!("test ! -e ~/other; {}\ngit add -A; git commit -qm work", self.work);
                let finished = self.run(&tollgate, user, &[], &script).await;

                assert_contains(&finished.stdout, self.passed);
                assert_lacks(&finished.stderr, "private home");
                assert_lacks(finished.stderr.to_lowercase(), "warn");
                assert_eq!(tollgate.outside("git show --format= --name-only").await, self.committed);
                assert_eq!((downloads("greeting"), downloads("farewell")), (1, 1), "{user:?}");
                tollgate.outside("git reset -q --hard HEAD^; git clean -qdfx").await;
            }
            assert_home_is_as(&tollgate, &before).await;
            assert_eq!(refused_by(&tollgate).await, [].into());
        }
    }
}

/// The directory above a program's `bin`.
fn installation(program: impl AsRef<Path>) -> PathBuf {
    program.as_ref().ancestors().nth(2).unwrap().canonicalize().unwrap()
}

#[tokio::test]
#[ignore = "needs Python and a C compiler"]
async fn a_python_project_under_pyenv() {
    let set_up = r#"mkdir -p ~/.pyenv/shims; echo 3.13 >~/.pyenv/version
        printf '#!/bin/sh\nexec ~/.pyenv/versions/$(cat ~/.pyenv/version)/bin/python "$@"' >~/.pyenv/shims/python
        chmod +x ~/.pyenv/shims/python
        printf '.venv\n*.so\n__pycache__\n' >.gitignore
        echo '#include <Python.h>
            static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native"};
            PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }' >native.c
        printf 'import unittest\nclass T(unittest.TestCase):\n def test(self): import greeting, farewell, native' >test_app.py"#;
    let python = Language {
        mounts: vec![(installation(tool("runtimes", "python")), ".pyenv/versions/3.13".into())],
        set_up: set_up.into(),
        programs: ".pyenv/shims",
        earlier: "python -m pip download --quiet greeting",
        work: r#"python -m venv .venv; . .venv/bin/activate
            pip install --quiet greeting farewell; pip freeze >requirements.txt
            cc -shared -fPIC -I "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')" -o native.so native.c
            python -m unittest"#,
        passed: "hello\ngoodbye\n",
        committed: "requirements.txt\n",
    };
    python.installs_builds_tests_and_commits().await;
}

#[tokio::test]
#[ignore = "needs Node"]
async fn a_node_project_under_nvm() {
    let set_up = r#"printf 'node_modules\n*.tgz\n' | tee .npmignore >.gitignore
        echo '{"name": "app", "version": "1.0.0", "scripts": {"build": "npm pack", "test": "node --test"}}' >package.json
        echo 'require("node:test")("imports", () => { require("greeting"); require("farewell") })' >app.test.js"#;
    let node = Language {
        mounts: vec![(installation(tool("runtimes", "node")), ".nvm/versions/node/v24".into())],
        set_up: set_up.into(),
        programs: ".nvm/versions/node/v24/bin",
        earlier: "npm install --silent greeting",
        work: "npm install greeting farewell; npm run build; test -s app-1.0.0.tgz; npm test",
        passed: "pass 1",
        committed: "package-lock.json\npackage.json\n",
    };
    node.installs_builds_tests_and_commits().await;
}

#[tokio::test]
#[ignore = "needs rustup, and Python to make the registry"]
async fn a_rust_project_under_rustup() {
    let toolchain = installation(env!("CARGO"));
    let name = toolchain.file_name().unwrap().to_str().unwrap().to_owned();
    let path = std::env::var_os("PATH").unwrap();
    let rustup = std::env::split_paths(&path).map(|it| it.join("rustup")).find(|it| it.is_file());
    let set_up = format!(
        r#"mkdir -p ~/.rustup ~/.cargo/bin src
        printf 'version = "12"\ndefault_toolchain = "{name}"\n' >~/.rustup/settings.toml
        for proxy in cargo rustc; do ln -s rustup ~/.cargo/bin/$proxy; done
        echo target >.gitignore
        printf '[package]\nname = "app"\nedition = "2021"\n' >Cargo.toml
        echo 'use {{farewell as _, greeting as _}}; fn main() {{}} #[test] fn links() {{ main() }}' >src/main.rs"#
    );
    let rust = Language {
        mounts: vec![
            (toolchain, format!(".rustup/toolchains/{name}")),
            (rustup.expect("rustup is not on PATH"), ".cargo/bin/rustup".into()),
        ],
        set_up,
        programs: ".cargo/bin",
        earlier: "cargo init --quiet; cargo add --quiet greeting; cargo fetch --quiet",
        work: "cargo add greeting farewell; cargo build; cargo test",
        passed: "1 passed",
        committed: "Cargo.lock\nCargo.toml\n",
    };
    rust.installs_builds_tests_and_commits().await;
}

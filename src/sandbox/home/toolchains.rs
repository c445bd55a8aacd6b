//! Where toolchains, package caches and their settings are. Paths start at the home directory.

/// Shown read-only, along with what is on `PATH`.
#[rustfmt::skip]
pub const TOOLCHAINS: &[&str] = &[
    ".pyenv", ".virtualenvs", ".local/share/virtualenvs", ".local/share/pipx", ".local/pipx", ".python-version",
    "miniconda3", "anaconda3", "miniforge3", "mambaforge", "micromamba", ".conda/envs", ".local/share/mamba/envs", ".pixi/envs",
    ".nvm", ".nvmrc", ".volta", ".local/share/fnm", ".bun/install/global", ".deno/bin",
    ".rustup", ".cargo/bin", "go/bin", "sdk", ".sdkman/candidates", ".jdks", ".rbenv", ".rvm",
    ".asdf", ".tool-versions", ".local/share/mise", ".terminfo", ".config/git/ignore", ".config/git/attributes",
];

/// Variables that name a toolchain.
#[rustfmt::skip]
pub const TOOLCHAIN_VARIABLES: &[&str] = &[
    "PYENV_ROOT", "NVM_DIR", "VOLTA_HOME", "RUSTUP_HOME", "GOROOT", "JAVA_HOME", "CONDA_PREFIX", "ASDF_DATA_DIR",
    "UV_PYTHON_INSTALL_DIR",
];

/// The agent finds what is there, and what it adds or changes is its own. uv and `pip --user` write beside their
/// installations, so those count too.
#[rustfmt::skip]
pub const CACHES: &[&str] = &[
    ".cache/pip", ".cache/uv", ".cache/pypoetry", ".cache/pre-commit", ".local/share/uv/python", ".local/share/uv/tools", ".local/lib",
    ".conda/pkgs", ".npm/_cacache", ".npm/_npx", ".cache/yarn", ".yarn/berry/cache", ".cache/pnpm", ".local/share/pnpm/store",
    ".cache/node", ".cache/node-gyp", ".bun/install/cache", ".cache/deno", ".cache/ms-playwright", ".cache/puppeteer",
    ".cargo/registry", ".cargo/git", "go/pkg/mod", ".cache/go-build", ".m2/repository", ".gradle/caches", ".gradle/wrapper",
    ".gradle/jdks", ".m2/wrapper", ".cache/huggingface/hub",
];

/// What tools write for themselves outside their usual caches. The summary does not name it.
#[rustfmt::skip]
pub const BOOKKEEPING: &[&str] = &[
    "go/pkg", ".config/go/telemetry", ".local/share/uv", ".local/share/pnpm", ".local/state/pnpm", ".mamba", ".local/share/mamba",
    ".local/state/gh", ".config/chromium", ".config/chromium-headless", ".config/google-chrome", ".bundle",
];

/// Variables that name a cache.
pub const CACHE_VARIABLES: [&str; 5] =
    ["PIP_CACHE_DIR", "UV_CACHE_DIR", "GOMODCACHE", "GOCACHE", "PLAYWRIGHT_BROWSERS_PATH"];

/// Copied with stand-ins for their secrets. They name the user's registries and mirrors.
#[rustfmt::skip]
pub const SETTINGS: &[&str] = &[
    ".npmrc", ".yarnrc", ".yarnrc.yml", ".bunfig.toml", ".config/pip/pip.conf", ".pip/pip.conf", ".config/uv/uv.toml", ".condarc",
    ".cargo/config.toml", ".cargo/config", ".config/go/env", ".config/mise/config.toml",
];

/// Variables that move a directory of the lists above.
pub const MOVED_BY: [(&str, &str); 8] = [
    ("XDG_CACHE_HOME", ".cache"),
    ("XDG_CONFIG_HOME", ".config"),
    ("XDG_DATA_HOME", ".local/share"),
    ("XDG_STATE_HOME", ".local/state"),
    ("CARGO_HOME", ".cargo"),
    ("GOPATH", "go"),
    ("GRADLE_USER_HOME", ".gradle"),
    ("npm_config_cache", ".npm"),
];

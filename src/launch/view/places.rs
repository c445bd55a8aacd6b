//! The usual places. The config adds to these lists, and `isolation.expose` takes from them.

/// Each gets an empty one in its place. Unix sockets cross network namespaces, and most of them are here.
pub const PRIVATE: [&str; 5] = ["/tmp", "/var/tmp", "/run", "/var/run", "/dev"];

/// Under /dev, by the start of the name. The last ones are for GPUs.
pub const DEVICES: [&str; 10] =
    ["null", "zero", "full", "random", "urandom", "nvidia", "dri", "kfd", "dxg", "accel"];

pub const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// Parts of /run that programs need and that hold no socket: NixOS keeps its system there.
pub const SYSTEM: [&str; 3] = ["/run/current-system", "/run/opengl-driver", "/run/wrappers"];

/// Root may write to these without any capability, and so run a program outside.
pub const KERNEL: [&str; 5] = ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/sys"];

/// Variables that list where programs and libraries are.
pub const SEARCH_PATHS: [&str; 5] = ["PATH", "PYTHONPATH", "VIRTUAL_ENV", "NODE_PATH", "LD_LIBRARY_PATH"];

/// A script may import what is beside it.
pub const SCRIPTS: [&str; 8] = ["py", "js", "mjs", "cjs", "ts", "sh", "rb", "pl"];

/// Where the distributions keep their root certificates.
pub const ROOT_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// In the home directory.
#[rustfmt::skip]
pub const CREDENTIALS: &[&str] = &[
    ".aws", ".azure", ".oci", ".kube", ".docker", ".ssh", ".gnupg", ".password-store", ".terraform.d/credentials.tfrc.json",
    ".netrc", ".git-credentials", ".pypirc", ".pgpass", ".my.cnf", ".vault-token", ".boto", ".s3cfg", ".databrickscfg",
    ".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials", ".cache/huggingface/token",
    ".cache/huggingface/stored_tokens", ".claude/.credentials.json", ".codex/auth.json", ".gemini/oauth_creds.json",
    ".config/gcloud", ".config/gh", ".config/glab-cli", ".config/hub", ".config/git/credentials", ".config/op",
    ".config/rclone", ".config/doctl", ".config/containers/auth.json", ".config/sops", ".config/github-copilot",
    ".local/share/keyrings", ".local/share/kwalletd", ".mozilla", ".config/google-chrome", ".config/chromium",
    ".bash_history", ".zsh_history", ".local/share/fish/fish_history",
];

/// Variables that name a file of credentials somewhere else.
pub const CREDENTIAL_VARIABLES: [&str; 5] = [
    "GOOGLE_APPLICATION_CREDENTIALS",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "KUBECONFIG",
    "NETRC",
];

/// In the home directory. What is written to one of these would run in the person's next shell.
#[rustfmt::skip]
pub const START_UP: &[&str] = &[
    ".profile", ".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".bash_aliases", ".zshenv", ".zshrc", ".zprofile",
    ".zlogin", ".zlogout", ".cshrc", ".tcshrc", ".kshrc", ".xprofile", ".config/fish", ".config/nushell",
    ".config/autostart", ".config/systemd", ".config/environment.d", ".cargo/env",
];

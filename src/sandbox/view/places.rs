//! The usual places, outside the home directory and in it.

/// Shown read-only. Other directories, such as /home, /mnt, /srv and most of /var, are not there.
#[rustfmt::skip]
pub const SYSTEM: &[&str] = &[
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/sys", "/nix", "/gnu", "/snap",
    "/var/lib/dpkg", "/var/lib/rpm", "/var/lib/pacman", "/var/lib/alternatives", "/var/lib/ca-certificates", "/var/lib/texmf",
    "/var/lib/gems", "/var/lib/ghc", "/var/cache/fontconfig", "/var/run", "/home/linuxbrew/.linuxbrew",
    "/run/current-system", "/run/opengl-driver", "/run/wrappers",
];

/// Each gets an empty one in its place. Unix sockets cross network namespaces, and most of them are here.
pub const SCRATCH: [&str; 4] = ["/tmp", "/var/tmp", "/run", "/dev/shm"];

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

/// Root may write to these without any capability, and so run a program outside.
pub const KERNEL: [&str; 4] = ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"];

/// Every login takes variables from these, keys among them.
pub const SYSTEM_START_UP: [&str; 6] =
    ["/etc/environment", "/etc/profile", "/etc/bash.bashrc", "/etc/pip.conf", "/etc/npmrc", "/etc/gitconfig"];

/// Where the distributions keep their root certificates.
pub const ROOT_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// In the home directory, which is not shown. These stay hidden even if the command names them, or the user a
/// directory above.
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

/// In the home directory. They often hold keys, and what is written to one runs in the person's next shell.
#[rustfmt::skip]
pub const START_UP: &[&str] = &[
    ".profile", ".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".bash_aliases", ".zshenv", ".zshrc", ".zprofile",
    ".zlogin", ".zlogout", ".cshrc", ".tcshrc", ".kshrc", ".xprofile", ".config/fish", ".config/nushell",
    ".config/autostart", ".config/systemd", ".config/environment.d", ".cargo/env",
    ".gitconfig", ".config/git/config", ".npmrc", ".claude.json",
];

//! The image that `scripts/dist` builds, and what `docker build` would be given.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};

use serde_json::Value;
use tokio::process::Command;

use crate::support::*;

const USER: u32 = 65532;

pub struct Image {
    pub root: PathBuf,
    config: Value,
    /// Else this is a user namespace with one user, and the files cannot keep their owners.
    has_owners: bool,
}

impl Image {
    pub async fn unpack(tollgate: &Tollgate) -> Self {
        let json = |name: &str| -> Value {
            serde_json::from_str(&tollgate.text_of(&format!("image/{name}"))).unwrap()
        };
        tollgate
            .outside(&format!("mkdir ../image ../root; tar -xf {:?} -C ../image", package("-image.tar")))
            .await;
        let manifest = json("manifest.json")[0].take();
        let has_owners = lchown(tollgate.path("image/manifest.json"), Some(USER), None).is_ok();
        let owners = if has_owners { "--same-owner" } else { "--no-same-owner" };
        for layer in manifest["Layers"].as_array().unwrap() {
            tollgate.outside(&format!("tar -xf ../image/{layer} -C ../root --numeric-owner {owners}")).await;
        }
        let config = json(manifest["Config"].as_str().unwrap())["config"].take();
        Self { root: tollgate.path("root"), config, has_owners }
    }

    fn words(&self, pointer: &str) -> Vec<&str> {
        let list = self.config.pointer(pointer).unwrap_or_else(|| panic!("the image has no {pointer}"));
        list.as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect()
    }

    /// As the image's user, with its variables, and with no file but its own.
    fn command(&self, words: &[&str]) -> Command {
        let (user, group) = self.config["User"].as_str().unwrap().split_once(':').unwrap();
        let flags = if self.has_owners { ["--setuid", "--setgid"] } else { ["--map-user", "--map-group"] };
        let mut command = Command::new("unshare");
        command.env_clear().envs(self.words("/Env").iter().map(|pair| pair.split_once('=').unwrap()));
        command.args([flags[0], user, flags[1], group, "--root"]).arg(&self.root).args(words);
        command
    }

    async fn is_healthy(&self) -> bool {
        let check = self.words("/Healthcheck/Test");
        assert_eq!(check[0], "CMD");
        Process::spawn(self.command(&check[1..])).finish().await.code == Some(0)
    }
}

#[tokio::test]
#[ignore = "needs the image"]
async fn the_sidecar_starts_from_the_image_and_passes_its_health_check() {
    let provider = Origin::new(Transport::Tls, bill_the_limit).await;
    let tollgate = Tollgate::with_providers("", &provider);
    let image = Image::unpack(&tollgate).await;
    let (etc, shared) = (image.root.join("etc/tollgate"), image.root.join("run/tollgate"));
    let mut config: toml::Table =
        tollgate.config_text().replace(tollgate.path("").to_str().unwrap(), "").parse().unwrap();
    fs::create_dir(&etc).unwrap();
    fs::write(etc.join("origin-ca.pem"), origin_ca()).unwrap();
    fs::write(etc.join("config.toml"), config.to_string()).unwrap();

    let mut command = image.command(&image.words("/Entrypoint"));
    command.args(["serve", "--sidecar", "/run/tollgate"]).env("OPENAI_API_KEY", OPENAI_KEY);
    let mut sidecar = Process::spawn(command);
    // The health check takes the port from the config.
    config["admin"]["listen"] = sidecar.stderr.wait_for("admin listening on http://").await.into();
    fs::write(etc.join("config.toml"), config.to_string()).unwrap();
    assert!(image.is_healthy().await);

    let [env, bundle] = ["env", "ca-bundle.pem"].map(|name| fs::read_to_string(shared.join(name)).unwrap());
    let variables = env.lines().map(|line| line.split_once('=').unwrap());
    let agent =
        Agent::trusting(&bundle, variables.map(|(name, value)| (name.into(), value.into())).collect());
    agent.send(Api::Chat.hello(&agent)).await.assert_ok();
    assert_eq!(provider.only_request().header("authorization"), Some(&*format!("Bearer {OPENAI_KEY}")));
    let public_roots = fs::read_dir("/usr/share/ca-certificates/mozilla").unwrap().count();
    assert_eq!(bundle.matches("BEGIN CERTIFICATE").count(), public_roots + 1);
    assert_eq!(image.config["User"], format!("{USER}:{USER}"));
    let owner = image.root.join("var/lib/tollgate/tollgate.db").metadata().unwrap().uid();
    assert_eq!(owner == USER, image.has_owners);

    sidecar.signal(Signal::TERM);
    sidecar.finish().await.assert_success();
    assert!(!image.is_healthy().await);
}

#[tokio::test]
#[ignore = "needs buildah and the packages"]
async fn the_context_of_a_docker_build_has_all_that_the_build_reads() {
    let tollgate = Tollgate::new("");
    tollgate.put("Dockerfile", "FROM scratch\nCOPY . /\n");
    let buildah = tool("packaging", "buildah");
    let prefix = buildah.trim_end_matches("/bin/buildah");
    let copy = format!(
        "CONTAINERS_HELPER_BINARY_DIR={prefix:?}/lib/podman {buildah:?} --root ~/images --runroot ~/run \
         --storage-driver vfs build --signature-policy {prefix:?}/etc/containers/policy.json --quiet \
         --file $PWD/../Dockerfile --output type=local,dest=$PWD {:?}",
        checkout()
    );
    tollgate.outside(&copy).await;

    // Beside a program, Cargo lists its sources and those of the library.
    let lists = fs::read_to_string(super::stack::build_demo().await.with_extension("d")).unwrap();
    let sources = lists.split_whitespace().filter_map(|path| Path::new(path).canonicalize().ok());
    let mut sources: Vec<_> =
        sources.filter_map(|it| Some(it.strip_prefix(checkout()).ok()?.to_owned())).collect();
    assert!(sources.iter().any(|path| path.ends_with("presets/openai.toml")), "{lists}");
    sources.retain(|path| !path.starts_with("target") && !tollgate.path("work").join(path).exists());
    assert!(sources.is_empty(), ".dockerignore leaves out {sources:?}");
    assert!(!tollgate.path("work/dist").exists() && !tollgate.path("work/.git").exists());

    let mut step = Command::new(tollgate.path("work/scripts/dist"));
    step.arg("root").env("TOLLGATE_BIN", package("/tollgate")).env("CARGO_NET_OFFLINE", "true");
    Process::spawn(step).finish().await.assert_success();
    assert!(tollgate.path("work/dist/root/files/usr/local/bin/tollgate").exists());
}

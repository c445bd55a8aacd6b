//! Runs the services of docker-compose.yml without Docker. Each gets a network namespace, joined by bridges to
//! the networks that the file gives it, and a root with only its own volumes. Commands, variables and health
//! checks come from that file and the Dockerfile. Tollgate's services run on the files of its image, and the others on
//! this machine's.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde_json::Value;
use tokio::process::Command;

use super::image::Image;
use crate::support::*;

pub struct Stack {
    tollgate: Tollgate,
    pub compose: Value,
    demo: PathBuf,
    image: Image,
    namespaces: BTreeMap<String, Namespace>,
    bridges: Namespace,
}

/// A network namespace, which lasts as long as the process that waits in it.
struct Namespace {
    pid: String,
    _holder: Process,
}

impl Namespace {
    async fn new() -> Self {
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", "ip link set lo up && echo pid $$ && exec cat"]);
        let mut holder = Process::spawn(command);
        Self { pid: holder.stdout.wait_for("pid").await, _holder: holder }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &self.pid, program]);
        command
    }

    async fn ip(&self, words: String) {
        let mut command = self.command("ip");
        command.args(words.split(' '));
        Process::spawn(command).finish().await.assert_success();
    }
}

/// The file as Compose itself reads it.
async fn compose(tollgate: &Tollgate, flags: &[&str]) -> Value {
    let mut command = tollgate.other_command(tool("compose", "docker-compose"), flags);
    command.args(["--env-file", "/dev/null", "config", "--format", "json"]).current_dir(checkout());
    command.env("POSTGRES_PASSWORD", DATABASE_PASSWORD).env("TOLLGATE_STORE_KEY", "k".repeat(32));
    Process::spawn(command).finish().await.assert_success().json()
}

fn names(map: &Value) -> Vec<&str> {
    map.as_object().unwrap().keys().map(String::as_str).collect()
}

fn words(list: &Value) -> Vec<String> {
    serde_json::from_value(list.clone()).unwrap_or_default()
}

pub async fn build_demo() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--frozen", "--example", "demo"]).current_dir(checkout());
    Process::spawn(cargo).finish_within(60 * PATIENCE).await.assert_success();
    PathBuf::from(env!("CARGO_BIN_EXE_tollgate")).with_file_name("examples/demo")
}

impl Stack {
    pub async fn build(flags: &[&str]) -> Self {
        let tollgate = Tollgate::new("");
        let (compose, demo) = (compose(&tollgate, flags).await, build_demo().await);
        let (image, bridges) = (Image::unpack(&tollgate).await, Namespace::new().await);
        let mut stack = Self { tollgate, compose, demo, image, namespaces: BTreeMap::new(), bridges };
        let (bridges, mut namespaces) = (&stack.bridges, BTreeMap::new());
        for (index, network) in names(&stack.compose["networks"]).into_iter().enumerate() {
            bridges.ip(format!("link add name br-{network} up type bridge")).await;
            bridges.ip(format!("address add 10.99.{index}.1/24 dev br-{network}")).await;
        }
        // As on Docker's host, there is a router between the networks. Only an internal one has no route to it.
        let mut forward = bridges.command("sh");
        forward.args(["-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"]);
        Process::spawn(forward).finish().await.assert_success();
        for service in stack.services() {
            let own = Namespace::new().await;
            for network in names(&stack.compose["services"][service]["networks"]) {
                let address = stack.address(service, network);
                let (link, (subnet, _)) = (format!("v{address}"), address.rsplit_once('.').unwrap());
                bridges
                    .ip(format!("link add name {link} type veth peer name {network} netns {}", own.pid))
                    .await;
                bridges.ip(format!("link set dev {link} master br-{network} up")).await;
                own.ip(format!("address add {address}/24 dev {network}")).await;
                own.ip(format!("link set dev {network} up")).await;
                if stack.compose["networks"][network]["internal"] != true {
                    own.ip(format!("route replace default via {subnet}.1")).await;
                }
            }
            namespaces.insert(service.to_owned(), own);
        }
        stack.namespaces = namespaces;
        stack
    }

    pub fn services(&self) -> Vec<&str> {
        names(&self.compose["services"])
    }

    pub fn address(&self, service: &str, network: &str) -> String {
        let place =
            |kind: &str, name| names(&self.compose[kind]).iter().position(|one| *one == name).unwrap();
        format!("10.99.{}.{}", place("networks", network), place("services", service) + 2)
    }

    /// Starts the service, and waits for its health check if it has one.
    pub async fn up(&self, service: &str) -> Process {
        let (settings, listed) = (&self.compose["services"][service], |text: &str| -> Vec<String> {
            serde_json::from_str(&text[text.find('[').unwrap()..]).unwrap()
        });
        let of_image = |name| self.instructions(service, name).last().map(|text| listed(text));
        let command = Some(words(&settings["command"])).filter(|words| !words.is_empty()).or(of_image("CMD"));
        let command = [of_image("ENTRYPOINT").unwrap_or_default(), command.unwrap()].concat();
        let process = self.spawn(service, &command);

        let check = words(&settings["healthcheck"]["test"]).get(1..).map(<[_]>::to_vec);
        if let Some(check) = check.or(of_image("HEALTHCHECK")) {
            let is_healthy = async || self.spawn(service, &check).finish().await.code == Some(0);
            eventually(service, async || is_healthy().await.then_some(())).await;
        }
        process
    }

    /// Does what the `postgres` image does at its first start.
    pub async fn up_postgres(&self) -> Process {
        let script = r#"cd "$1" && echo "$POSTGRES_PASSWORD" >password &&
            "$0/initdb" -D data --no-sync --auth=scram-sha-256 --username="$POSTGRES_USER" --pwfile=password &&
            echo 'host all all all scram-sha-256' >>data/pg_hba.conf &&
            echo "CREATE DATABASE $POSTGRES_USER" | "$0/postgres" --single -F -D data postgres &&
            exec "$0/postgres" -D data -F -h '*' -k '' -c dynamic_shared_memory_type=mmap"#;
        let mut command = self.namespaces["postgres"].command("unshare");
        command
            .args(["--ipc", "--map-user=65534", "--map-group=65534", "sh", "-c", script])
            .env("LC_ALL", "C");
        let server = fs::canonicalize(tool("postgres", "postgres")).unwrap();
        command.arg(server.parent().unwrap()).arg(self.tollgate.path("home"));
        for (name, value) in self.compose["services"]["postgres"]["environment"].as_object().unwrap() {
            command.env(name, value.as_str().unwrap());
        }
        let mut process = Process::spawn(command);
        process.stderr.wait_for("ready to accept connections").await;
        process
    }

    pub async fn exec(&self, service: &str, command: &[&str]) -> Finished {
        self.spawn(service, &command.iter().map(ToString::to_string).collect::<Vec<_>>()).finish().await
    }

    /// The arguments of each such instruction in the service's stage of the Dockerfile.
    fn instructions(&self, service: &str, name: &str) -> Vec<String> {
        let target = self.compose["services"][service]["build"]["target"].as_str().unwrap();
        let text = fs::read_to_string(checkout().join("Dockerfile")).unwrap();
        let stage = text.split_once(&format!(" AS {target}\n")).unwrap().1.split("\nFROM ").next().unwrap();
        stage.lines().filter_map(|line| Some(line.strip_prefix(name)?.trim().to_owned())).collect()
    }

    fn spawn(&self, service: &str, words: &[String]) -> Process {
        let settings = &self.compose["services"][service];
        let user = self.instructions(service, "USER").remove(0);
        let mut command = self.namespaces[service].command(&tool("compose", "bwrap"));
        command.args(["--unshare-user", "--uid", user.split(':').next().unwrap(), "--cap-drop", "ALL"]);
        command.args(["--unshare-pid", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]);
        // The image has no shell, so a test that looks around in a container brings this machine's.
        let root = if words[0] == "tollgate" { self.image.root.as_path() } else { "/".as_ref() };
        for system in ["usr", "bin", "lib", "lib64", "etc/ssl/certs"] {
            command.arg("--ro-bind-try").arg(root.join(system)).arg(format!("/{system}"));
        }
        if words[0] != "tollgate" {
            command.args(["--tmpfs", "/usr/local/bin"]);
            command.arg("--ro-bind").arg(&self.tollgate.binary).arg("/usr/local/bin/tollgate");
            command.arg("--ro-bind").arg(&self.demo).arg("/usr/local/bin/demo");
        }
        command.arg("--ro-bind").arg(self.hosts(service)).arg("/etc/hosts");
        fs::write(self.tollgate.path("resolv.conf"), "nameserver 127.0.0.11\n").unwrap();
        command.arg("--ro-bind").arg(self.tollgate.path("resolv.conf")).arg("/etc/resolv.conf");
        for tmpfs in self::words(&settings["tmpfs"]) {
            command.args(["--tmpfs", tmpfs.split(':').next().unwrap()]);
        }
        for volume in settings["volumes"].as_array().unwrap() {
            // A bind mount's source is absolute already.
            let source = self.tollgate.path("work").join(volume["source"].as_str().unwrap());
            if volume["type"] == "volume" {
                fs::create_dir_all(&source).unwrap();
            }
            command.arg(if volume["read_only"] == true { "--ro-bind" } else { "--bind" });
            command.arg(source).arg(volume["target"].as_str().unwrap());
        }
        command.args(["--remount-ro", "/", "--clearenv", "--setenv", "PATH", "/usr/local/bin:/usr/bin:/bin"]);
        for variable in self.instructions(service, "ENV") {
            command.arg("--setenv").args(variable.splitn(2, '='));
        }
        for (name, value) in settings["environment"].as_object().into_iter().flatten() {
            command.args(["--setenv", name, value.as_str().unwrap()]);
        }
        command.args(words);
        Process::spawn(command)
    }

    /// The names of the service's neighbours. In both families, since there is no name server to ask for either.
    fn hosts(&self, service: &str) -> PathBuf {
        let (path, mut text) = (self.tollgate.path(&format!("{service}.hosts")), String::new());
        for network in names(&self.compose["services"][service]["networks"]) {
            for (name, other) in self.compose["services"].as_object().unwrap() {
                if other["networks"].get(network).is_some() {
                    text += &format!("{0} {name}\n::ffff:{0} {name}\n", self.address(name, network));
                }
            }
        }
        if !path.exists() {
            fs::write(&path, text).unwrap();
        }
        path
    }
}

//! Looking names up, under the system's settings as they are now: a laptop changes networks during a run.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use parking_lot::Mutex;

use crate::base::target::Host;
use crate::config::file::Upstream;

/// What a resolver reads when it is made.
const SETTINGS: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];

/// For each of those files: its inode, its size and when it last changed.
type Versions = [Option<(u64, u64, i64, i64)>; 2];

#[derive(Clone, Copy)]
pub enum ChosenBy {
    /// Only a bare name goes through the search list: `api.example.com.corp.lan` is not what was judged.
    Agent,
    /// The name is from the config, and is looked up as any program would, such as `otel.monitoring.svc`.
    Operator,
}

#[derive(Default)]
pub struct Dns(Mutex<Option<(Versions, Arc<TokioResolver>)>>);

impl Dns {
    pub async fn lookup(
        &self,
        config: &Upstream,
        host: &Host,
        chosen_by: ChosenBy,
    ) -> Result<Vec<IpAddr>, String> {
        let name = match chosen_by {
            ChosenBy::Agent if host.as_str().contains('.') => format!("{host}."),
            _ => host.to_string(),
        };
        let resolver = self.resolver(config)?;
        match tokio::time::timeout(config.connect_timeout.0, resolver.lookup_ip(name)).await {
            Ok(Ok(found)) => Ok(found.iter().collect()),
            Ok(Err(error)) if error.is_no_records_found() => Err("DNS has no address for it".into()),
            Ok(Err(error)) => Err(error.to_string()),
            Err(_) => Err("DNS did not answer in time".into()),
        }
    }

    /// New settings get a new resolver, so that the answers of the old network are forgotten too.
    fn resolver(&self, config: &Upstream) -> Result<Arc<TokioResolver>, String> {
        let now = SETTINGS.map(|path| {
            std::fs::metadata(path)
                .ok()
                .map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
        });
        let mut current = self.0.lock();
        match &*current {
            Some((versions, resolver)) if *versions == now => Ok(resolver.clone()),
            _ => Ok(current.insert((now, make_resolver(config)?.into())).1.clone()),
        }
    }
}

fn make_resolver(config: &Upstream) -> Result<TokioResolver, String> {
    let server = |address: SocketAddr| {
        let mut server = NameServerConfig::udp_and_tcp(address.ip());
        server.connections.iter_mut().for_each(|connection| connection.port = address.port());
        server
    };
    let builder = if config.dns.is_empty() {
        TokioResolver::builder_tokio()
            .map_err(|error| format!("the system's DNS settings cannot be read ({error})"))?
    } else {
        let servers = config.dns.iter().map(|address| server(address.0)).collect();
        TokioResolver::builder_with_config(
            ResolverConfig::from_name_servers(servers),
            TokioRuntimeProvider::default(),
        )
    };
    builder.build().map_err(|error| error.to_string())
}

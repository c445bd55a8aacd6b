//! `tollgate serve`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::admin::listener::Admin;
use crate::config::{Config, Options};
use crate::control::{open_store, proxy_address};
use crate::credential::keyring::Keyring;
use crate::notify::Notifier;
use crate::proxy::inbound::listener;
use crate::proxy::state::{ProxyState, Setup, reload};

/// How long open streams may go on after SIGTERM. Kubernetes kills after thirty seconds.
const DRAIN_WITHIN: Duration = Duration::from_secs(25);

pub async fn execute(options: Options, sidecar: Option<PathBuf>) -> Result<u8> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut told_to_stop = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    crate::base::files::raise_open_file_limit();
    // With huge pages, the unused parts of connections' buffers are resident too: a fifth more memory.
    #[cfg(target_os = "linux")]
    rustix::thread::disable_transparent_huge_pages(true).ok();
    // They are read only once, so not later, when no descriptor may be free.
    std::sync::LazyLock::force(&crate::upstream::roots::SYSTEM_ROOTS);
    let source = options.read()?;
    let config = Config::parse(&source, &options)?;
    config.check_listeners()?;
    let [proxy_scheme, admin_scheme] =
        [&config.proxy.tls, &config.admin.tls].map(|tls| if tls.is_some() { "https" } else { "http" });
    let store = open_store(&options, &config).await?;
    let socket = bind(config.proxy.listen.0, "proxy.listen").await?;
    let admin_socket = bind(config.admin.listen.0, "admin.listen").await?;
    let (local, admin_local) = (socket.local_addr()?, admin_socket.local_addr()?);
    let gate = ProxyState::open(Setup {
        address: proxy_address(&config, local),
        config,
        store: store.clone(),
        keyring: Keyring::new(options.env.clone()),
        listeners: vec![local, admin_local],
        attached: false,
        is_watched: true,
    })
    .await?;
    let credentials: Vec<_> = gate.settings().config.credentials().cloned().collect();
    gate.broker.learn(&credentials).await;
    if let Some(directory) = &sidecar {
        super::sidecar::start(&gate, directory).await?;
    }
    let admin = Admin::open(&gate, admin_local, false).await?;
    let notifier = Notifier::start(&gate, admin.links.base())?;
    admin.serve(admin_socket, notifier.routes());
    reload::follow(&gate, options, source, None)?;
    listener::start(&gate, socket);
    tracing::info!("proxy listening on {proxy_scheme}://{local}");
    tracing::info!("admin listening on {admin_scheme}://{admin_local}");

    let outdated = tokio::select! {
        () = told_to_stop() => None,
        error = store.outdated() => Some(error),
    };
    tracing::info!("draining: open requests have {} seconds to finish", DRAIN_WITHIN.as_secs());
    tokio::select! {
        _ = tokio::time::timeout(DRAIN_WITHIN, gate.drain()) => {}
        () = told_to_stop() => {}
    }
    gate.close().await;
    outdated.map_or(Ok(()), Err)?;
    notifier.finish().await;
    store.close().await?;
    Ok(0)
}

async fn bind(address: SocketAddr, key: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} (`{key}`)"))
}

//! `tollgate console` and `tollgate token`.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail};
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::output::Output;
use crate::admin::auth::admin_token::Token;
use crate::admin::console::links::Links;
use crate::admin::listener::Admin;
use crate::config::{Config, Options};
use crate::control::remote::URL_VARIABLE;
use crate::control::{Control, open_store, proxy_address};
use crate::credential::keyring::Keyring;
use crate::proxy::state::{ProxyState, Setup};
use crate::store::Store;

pub async fn link(options: Options, output: Output) -> Result<u8> {
    super::outside_run("get an admin credential")?;
    let config = options.load()?;
    let link: Value = match Control::open(&options, &config).await? {
        Control::Local(store) => match Links::find(&store).await? {
            Some(links) => json!({"url": links.sign_in(&super::user(), None).await?}),
            None => return serve_past_runs(store, config, options, output).await,
        },
        Control::Remote(api) => api.post("/sign-in-links", &json!({"by": super::user()})).await?,
    };
    show(&link, output)
}

fn show(link: &Value, output: Output) -> Result<u8> {
    output.show(link, |link| link["url"].as_str().unwrap_or_default().to_owned())
}

/// Serves a console with no proxy beside it, on a free loopback port, until it is told to stop.
async fn serve_past_runs(store: Store, config: Config, options: Options, output: Output) -> Result<u8> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on loopback")?;
    let local = socket.local_addr()?;
    let gate = ProxyState::open(Setup {
        address: proxy_address(&config, config.proxy.listen.0),
        config,
        store: store.clone(),
        keyring: Keyring::new(options.env),
        listeners: vec![local],
        attached: true,
        is_watched: false,
    })
    .await?;
    let admin = Admin::open(&gate, local, true).await?;
    admin.serve(socket, axum::Router::new());
    show(&json!({"url": admin.links.sign_in_to_runs(&super::user()).await?}), output)?;
    tracing::info!("no console was running, so this command serves one until you press Ctrl-C");
    tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    gate.close().await;
    store.close().await?;
    Ok(0)
}

pub async fn token(options: Options, output: Output) -> Result<u8> {
    super::outside_run("get an admin credential")?;
    let config = options.load()?;
    if options.env.get(URL_VARIABLE).is_some() {
        bail!("a gateway does not give out its token; unset TOLLGATE_URL and run this on the gateway");
    }
    let store = open_store(&options, &config).await?;
    let keyring = Keyring::new(options.env);
    let token = Token::open(&config.admin, &store, &keyring).await?.current(&keyring)?;
    output.show(&json!({"token": token.expose_secret()}), |_| token.expose_secret().to_owned())
}

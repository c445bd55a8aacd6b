//! `tollgate store`.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::output::Output;
use crate::audit::{Kind, Record};
use crate::base::clock::Timestamp;
use crate::base::files::make_private_directory;
use crate::base::text::count;
use crate::config::Options;
use crate::control::open_store;
use crate::control::remote::Remote;
use crate::store::key::{KEY_FILE, NEXT_KEY_FILE, StoreKey};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Seal everything again under `store.next_key`, or under a new key file if the config names no key
    #[command(after_help = "Example:\n  tollgate store rotate-key")]
    RotateKey,
}

pub async fn execute(Command::RotateKey: Command, options: Options, output: Output) -> Result<u8> {
    super::outside_run("rotate the store key")?;
    let config = options.load()?;
    ensure!(
        Remote::named(&options, &config)?.is_none(),
        "the key is rotated in the store itself; run this with the gateway's config, and without TOLLGATE_URL"
    );
    let own_files = config.store.key.is_none().then(Options::state_directory).transpose()?;
    match &own_files {
        Some(state) => {
            make_private_directory(state)?;
            StoreKey::read_or_make(&state.join(NEXT_KEY_FILE))?;
        }
        None => ensure!(
            config.store.next_key.is_some(),
            "name the new key with `store.next_key`, start every replica again with that config, and repeat this \
             command. To make a key: openssl rand -hex 32"
        ),
    }
    let store = open_store(&options, &config).await?;
    ensure!(!store.key().next_is_the_same(), "`store.next_key` is the same key as `store.key`");
    let record = Record { approver: Some(super::user()), ..Record::new(Kind::StoreKeyRotated) };
    let resealed = store.rotate_key(record.entry([].into())).await?;
    store.close().await?;
    let next_step = match own_files {
        Some(state) => {
            let file = state.join(KEY_FILE);
            let old = state.join(format!("{KEY_FILE}.until-{}", Timestamp::now().millis() / 1000));
            std::fs::hard_link(&file, &old)
                .and_then(|()| std::fs::rename(state.join(NEXT_KEY_FILE), &file))
                .with_context(|| format!("cannot replace {}", file.display()))?;
            format!("The new key is in {}, and the old one in {}.", file.display(), old.display())
        }
        None => "Now make that key `store.key`, and remove `store.next_key`.".into(),
    };
    output.show(&json!({"resealed": resealed}), |_| {
        format!(
            "Sealed {} again, and the old key opens nothing in the store. {next_step} Backups from before still need \
             the old one.",
            count(resealed as u64, "value")
        )
    })
}

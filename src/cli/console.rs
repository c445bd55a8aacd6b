//! `tollgate console` and `tollgate token`.

use anyhow::{Result, bail};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::output::Output;
use crate::admin::auth::admin_token::Token;
use crate::admin::console::links::Links;
use crate::config::Options;
use crate::control::remote::URL_VARIABLE;
use crate::control::{Control, open_store};
use crate::credential::keyring::Keyring;

pub async fn link(control: &Control, output: Output) -> Result<u8> {
    super::outside_run("get an admin credential")?;
    let link: Value = match control {
        Control::Local(store) => {
            json!({"url": Links::find(store).await?.sign_in(&super::user(), None).await?})
        }
        Control::Remote(api) => api.post("/sign-in-links", &json!({"by": super::user()})).await?,
    };
    output.show(&link, |link| link["url"].as_str().unwrap_or_default().to_owned())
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

//! `tollgate offboard`.

use anyhow::Result;
use serde_json::json;

use super::output::Output;
use crate::config::access::Name;
use crate::control::Control;
use crate::control::offboard::{Offboarded, offboard};

pub async fn execute(name: Name, control: &Control, output: Output) -> Result<u8> {
    super::outside_run("end a person's access")?;
    let by = super::user();
    let ended: Offboarded = match control {
        Control::Local(store) => offboard(store, &name, &by).await?,
        Control::Remote(api) => api.post("/offboard", &json!({"name": name, "by": by})).await?,
    };
    output.show(&ended, |ended| match ended.total() {
        0 => format!(
            "{} has no token, session, run or grant. Check the spelling with `tollgate tokens list`.",
            name.as_str()
        ),
        _ => format!(
            "Ended {} of {}. If they sign in with OIDC, remove them from `[access]` or the provider too.",
            ended.summary(),
            name.as_str()
        ),
    })
}

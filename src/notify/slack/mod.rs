//! Slack: a message for each held call, and what a click on its buttons does.

pub mod callback;
mod message;
pub mod socket;

use anyhow::{Context, Result, bail};
use secrecy::ExposeSecret;
use serde_json::Value;

use super::Notifier;
use super::view::View;
use crate::approval::delivery::Delivery;
use crate::approval::{Answer, Approval, Decider, Scope, State, decide};
use crate::base::target::Target;
use crate::base::text::shorten;
use crate::config::access::Person;
use crate::config::approvals::Slack;
use crate::config::credential::SecretSource;

/// Posts the question, or with its `receipt` brings the message up to date.
pub async fn send(
    notifier: &Notifier,
    config: &Slack,
    view: &View,
    receipt: Option<&str>,
) -> Result<Option<String>> {
    let approval = &view.approval;
    let may_change =
        approval.state == State::Pending || approval.delivery.as_ref().is_some_and(Delivery::may_change);
    let mut message =
        message::about(view, &crate::control::approval_url(&notifier.console_url, &approval.id));
    if let Some((channel, ts)) = receipt.and_then(|receipt| receipt.split_once(' ')) {
        (message["channel"], message["ts"]) = (channel.into(), ts.into());
        call(notifier, &config.token, "chat.update", message).await?;
        return Ok(may_change.then(|| format!("{channel} {ts}")));
    }
    message["channel"] = config.channel.as_str().into();
    (message["unfurl_links"], message["unfurl_media"]) = (false.into(), false.into());
    let posted = call(notifier, &config.token, "chat.postMessage", message).await?;
    // An update needs the channel's id, and the config may give its name.
    let (channel, ts) =
        posted["channel"].as_str().zip(posted["ts"].as_str()).context("Slack named no message")?;
    Ok(may_change.then(|| format!("{channel} {ts}")))
}

/// Posts a message that asks nothing.
pub async fn announce(
    notifier: &Notifier,
    config: &Slack,
    title: &str,
    text: &str,
    link: &str,
) -> Result<()> {
    let mut message = message::announcement(title, text, link);
    message["channel"] = config.channel.as_str().into();
    (message["unfurl_links"], message["unfurl_media"]) = (false.into(), false.into());
    call(notifier, &config.token, "chat.postMessage", message).await.map(drop)
}

async fn call(notifier: &Notifier, token: &SecretSource, method: &str, arguments: Value) -> Result<Value> {
    let slack = Target::parse("slack.com", true).map_err(anyhow::Error::msg)?;
    let bearer = format!("Bearer {}", notifier.secret(token)?.expose_secret());
    let (path, headers) = (format!("/api/{method}"), [("authorization", &*bearer)]);
    let reply = notifier.post(&slack, &path, &headers, arguments.to_string()).await?;
    let reply: Value = serde_json::from_slice(&reply).context("Slack's reply is not JSON")?;
    match reply["error"].as_str().unwrap_or("no reason") {
        _ if reply["ok"] == true => Ok(reply),
        error @ ("not_in_channel" | "channel_not_found") => {
            bail!("{method} failed with {error} (check `approvals.slack.channel`, and invite the app to it)")
        }
        error => bail!("{method} failed with {}", shorten(error, 200)),
    }
}

/// Acts on a `block_actions` payload that is known to come from Slack.
async fn clicked(notifier: &Notifier, config: &Slack, payload: &Value) {
    let (Some((id, answer)), Some(user)) = (choice(payload), payload["user"]["id"].as_str()) else { return };
    let (title, text) = match decide(notifier, config, id, answer, &payload["user"]).await {
        Ok(approval) if approval.state == State::Pending => {
            ("Your approval counts.", decide::outcome(&approval))
        }
        Ok(_) => return,
        Err(refusal) => ("Your click had no effect.", notifier.describe(&refusal)),
    };
    let note = message::note(title, &text, &payload["channel"]["id"], user);
    if let Err(error) = call(notifier, &config.token, "chat.postEphemeral", note).await {
        tracing::warn!("cannot tell {user} in Slack what their click did: {}", notifier.describe(&error));
    }
}

fn choice(payload: &Value) -> Option<(&str, Answer)> {
    let action = Some(&payload["actions"][0]).filter(|_| payload["type"] == "block_actions")?;
    let reason =
        payload["state"]["values"][message::REASON][message::REASON]["value"].as_str().map(str::trim);
    let answer = match action["action_id"].as_str()? {
        message::APPROVE => Answer::Approve { scope: Scope::Once },
        message::APPROVE_FOR_RUN => Answer::Approve { scope: Scope::Run },
        message::APPROVE_ALWAYS => Answer::Approve { scope: Scope::Always },
        message::DENY => Answer::Deny { reason: reason.filter(|text| !text.is_empty()).map(str::to_owned) },
        _ => return None,
    };
    Some((action["value"].as_str()?, answer))
}

async fn decide(
    notifier: &Notifier,
    config: &Slack,
    id: &str,
    answer: Answer,
    user: &Value,
) -> Result<Approval> {
    let member = user["id"].as_str().unwrap_or_default();
    if !config.approvers.iter().any(|approver| approver == member) {
        tracing::warn!(
            "{member} clicked on {} in Slack, and is not in `approvals.slack.approvers`",
            shorten(id, 40)
        );
        bail!("You are not among those who may decide this. Your member id is {member}");
    }
    // Only approvals that were sent to this channel can be decided from it.
    let (wanted, destination) = (id.to_owned(), config.destination());
    if !notifier.gate.store.read(move |tx| tx.has_open_notice(&wanted, &destination)).await? {
        match notifier.control.approval(id).await {
            Ok(approval) if approval.state != State::Pending => {
                return Err(decide::DecideError::Closed(approval.into()).into());
            }
            _ => bail!("Your click reached a Tollgate that did not ask this. Try again, or use the console"),
        }
    }
    let by = user["username"].as_str().map_or_else(|| member.to_owned(), |name| format!("{name} ({member})"));
    let person = config.names.get(member).cloned().map(Person::named);
    let by = person.as_ref().map_or(by, |person| person.name.as_str().to_owned());
    let decider = Decider { by, via: "slack".into() };
    Ok(decide::decide(&notifier.gate.store, id, answer, decider, person).await??)
}

//! Rules through which money can be spent that the budget does not see.

use http::Method;

use super::{named_targets, target_of};
use crate::base::target::Target;
use crate::config::Config;
use crate::config::rule::Rule;
use crate::config::values::Verdict;
use crate::matcher::pattern::{PathPattern, Ports};
use crate::matcher::scope::{host_matches, method_matches};
use crate::provider::bundled::seller_at;
use crate::proxy::state::settings::service_at;

/// No rule names it, so one that matches it matches any endpoint.
const ANY_ENDPOINT: &str = "/v1/any-endpoint";

pub fn problem(rule: &Rule, config: &Config) -> Option<String> {
    let opens_posts = rule.action != Verdict::Deny
        && !rule.always
        && rule.tool.is_none()
        && method_matches(rule.method.as_ref(), &Method::POST);
    match rule.price_usd {
        _ if !opens_posts => None,
        Some(price) => flat_on_any_endpoint(rule, config).map(|target| {
            format!(
                "opens every endpoint of {} that cannot be metered, such as batches, at a flat {price} whatever it \
                 costs. Give it the `path` that this price is for",
                target.authority()
            )
        }),
        None => named_targets(rule).find(|target| is_unmetered_model_api(rule, target, config)).map(|target| {
            format!(
                "opens {0}, which looks like a model API. A call there in a format that Tollgate does not know is \
                 not metered. To refuse those add a [[meter]] with host = \"{0}\", or give the rule a `price_usd` (0 if it is free)",
                target.authority()
            )
        }),
    }
}

fn flat_on_any_endpoint(rule: &Rule, config: &Config) -> Option<Target> {
    let is_narrowed = rule.when.is_some()
        || rule.path.as_ref().is_some_and(|paths| !paths.iter().any(|path| path.matches(ANY_ENDPOINT)));
    // For a rule with a wildcard, or with no host.
    let usual =
        ["api.openai.com", "api.anthropic.com"].into_iter().filter_map(|host| Target::parse(host, true).ok());
    let declared = config.meters.iter().flat_map(|meter| meter.host.iter()).filter_map(target_of);
    named_targets(rule).chain(declared).chain(usual).filter(|_| !is_narrowed).find(|target| {
        rule.host.as_ref().is_none_or(|hosts| host_matches(hosts, target))
            && service_at(config, target).is_some()
    })
}

fn is_unmetered_model_api(rule: &Rule, target: &Target, config: &Config) -> bool {
    let paths = || rule.path.iter().flat_map(|all| all.iter()).map(PathPattern::text);
    let is_sold = || paths().chain(["/"]).any(|path| seller_at(&format!("{target}{path}")).is_some());
    let meter_lacks_port = (config.meters.iter().flat_map(|meter| meter.host.iter()))
        .any(|host| host.ports() == Ports::Default && host.matches_host(&target.host));
    service_at(config, target).is_none() && (meter_lacks_port || is_sold())
}

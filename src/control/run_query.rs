//! A filter on runs as the query of `GET /v1/runs`, in which `label` may be repeated.

use clap::ValueEnum;

use crate::audit::name_of;
use crate::base::clock::parse_time;
use crate::base::labels::MAX_LABELS;
use crate::run::status::{RunFilter, Sort, State};

pub const USUAL_LIMIT: u32 = 1000;

pub fn write(filter: &RunFilter) -> String {
    let fields = [
        ("id", filter.id.clone()),
        ("search", filter.search.clone()),
        ("owner", filter.owner.clone()),
        ("project", filter.project.clone()),
        ("profile", filter.profile.clone()),
        ("parent", filter.parent.clone()),
        ("state", filter.state.as_ref().map(name_of)),
        ("since", filter.since.map(|time| time.to_string())),
        ("until", filter.until.map(|time| time.to_string())),
        ("sort", (filter.sort != Sort::default()).then(|| name_of(&filter.sort))),
        ("offset", (filter.offset > 0).then(|| filter.offset.to_string())),
        ("limit", Some(filter.limit.to_string())),
    ];
    form_urlencoded::Serializer::new(String::new())
        .extend_pairs(fields.into_iter().filter_map(|(name, value)| Some((name, value?))))
        .extend_pairs(filter.labels.iter().map(|label| ("label", label)))
        .finish()
}

pub fn read(fields: Vec<(String, String)>) -> Result<RunFilter, String> {
    let mut filter = RunFilter { limit: USUAL_LIMIT, ..RunFilter::default() };
    for (name, value) in fields {
        set(&mut filter, &name, value).map_err(|why| format!("`{name}`: {why}"))?;
    }
    Ok(filter)
}

fn set(filter: &mut RunFilter, name: &str, value: String) -> Result<(), String> {
    let count = |text: &str| text.parse::<u32>().map_err(|error| error.to_string());
    match name {
        "id" => filter.id = Some(value),
        "search" => filter.search = Some(value),
        "owner" => filter.owner = Some(value),
        "project" => filter.project = Some(value),
        "profile" => filter.profile = Some(value),
        "parent" => filter.parent = Some(value),
        "label" if filter.labels.len() == MAX_LABELS => {
            return Err(format!("a run has at most {MAX_LABELS}"));
        }
        "label" => filter.labels.push(value),
        "state" => {
            filter.state = Some(State::from_str(&value, false).map_err(|_| "expected active or ended")?)
        }
        "since" => filter.since = Some(parse_time(&value)?),
        "until" => filter.until = Some(parse_time(&value)?),
        "sort" => {
            filter.sort =
                Sort::from_str(&value, false).map_err(|_| "expected active, newest, oldest or spent")?;
        }
        "offset" => filter.offset = count(&value)?,
        "limit" => filter.limit = count(&value)?,
        _ => return Err("there is no such parameter".into()),
    }
    Ok(())
}

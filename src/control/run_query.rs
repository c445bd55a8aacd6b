//! A filter on runs as the query of `GET /v1/runs`, in which `label` may be repeated.

use crate::audit::name_of;
use crate::run::status::{RunFilter, Sort};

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

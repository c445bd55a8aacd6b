//! Keeping a settings file in the private home up to date with the user's. What the user has changed since the last
//! run wins. What only the agent's program has changed stays, such as its note that this project is trusted.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use serde_json::Value;

use crate::base::dir::Dir;

const MAX_FILE: u64 = 16 << 20;

#[derive(Clone, Copy)]
pub enum Syntax {
    Json,
    Toml,
}

impl Syntax {
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()? {
            "json" => Some(Self::Json),
            "toml" => Some(Self::Toml),
            _ => None,
        }
    }

    pub fn parse(self, text: &str) -> Option<Value> {
        match self {
            Self::Json => serde_json::from_str(text).ok(),
            Self::Toml => toml::from_str(text).ok(),
        }
    }

    pub fn write(self, value: &Value) -> Option<String> {
        match self {
            Self::Json => serde_json::to_string_pretty(value).ok(),
            Self::Toml => toml::to_string(value).ok(),
        }
    }
}

/// `last_copy` holds the user's text as it was at the last run.
pub fn update(directory: &Dir, name: &OsStr, last_copy: &Path, users: &str) -> io::Result<()> {
    let last = std::fs::read_to_string(last_copy).ok();
    let agents = directory.read(name, MAX_FILE).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    if agents.is_some() && last.as_deref() == Some(users) {
        return Ok(());
    }
    let merged = Syntax::of(name.as_ref()).zip(agents).filter(|(_, agents)| Some(agents) != last.as_ref());
    let merged = merged.and_then(|(syntax, agents)| {
        let last = last.and_then(|last| syntax.parse(&last));
        syntax.write(&merge(last.as_ref(), Some(&syntax.parse(users)?), Some(&syntax.parse(&agents)?))?)
    });
    directory.make_way(name, rustix::fs::FileType::RegularFile)?;
    directory.write(name, merged.as_deref().unwrap_or(users).as_bytes())?;
    std::fs::write(last_copy, users)
}

fn merge(last: Option<&Value>, users: Option<&Value>, agents: Option<&Value>) -> Option<Value> {
    match (users, agents) {
        _ if users == last => agents.cloned(),
        (Some(Value::Object(users)), Some(Value::Object(agents))) => {
            let names = users.keys().chain(agents.keys().filter(|name| !users.contains_key(*name)));
            let member = |name: &String| {
                Some((
                    name.clone(),
                    merge(last.and_then(|it| it.get(name)), users.get(name), agents.get(name))?,
                ))
            };
            Some(Value::Object(names.filter_map(member).collect()))
        }
        _ => users.cloned(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_users_changes_win_and_the_programs_own_stay() {
        let last = json!({"theme": "dark", "model": "a", "servers": {"old": 1}});
        let users = json!({"theme": "dark", "model": "b", "servers": {"new": 2}});
        let agents =
            json!({"theme": "light", "model": "c", "servers": {"old": 1, "own": 3}, "trusted": true});
        assert_eq!(
            merge(Some(&last), Some(&users), Some(&agents)),
            Some(json!({"theme": "light", "model": "b", "servers": {"new": 2, "own": 3}, "trusted": true}))
        );
    }
}

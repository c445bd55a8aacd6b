//! Following a path as the kernel does, and noting everything on the way.

use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

/// Linux's own limit.
const MAX_LINKS: usize = 40;

#[derive(Default)]
pub struct Route {
    /// Without links.
    pub end: PathBuf,
    pub directories: Vec<PathBuf>,
    /// Each with its text.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// The way goes on behind `end`, a directory that may not be entered now.
    pub is_barred: bool,
}

impl Route {
    /// None if nothing is there.
    pub fn to(path: &Path) -> Option<Self> {
        let mut route = Self::default();
        route.follow(&std::path::absolute(path).ok()?)?;
        Some(route)
    }

    fn follow(&mut self, path: &Path) -> Option<()> {
        for part in path.components() {
            match part {
                _ if self.is_barred => break,
                Component::RootDir => self.end = "/".into(),
                Component::ParentDir => drop(self.end.pop()),
                Component::Normal(name) => {
                    let next = self.end.join(name);
                    self.directories.push(self.end.clone());
                    match std::fs::read_link(&next) {
                        Ok(_) if self.links.len() == MAX_LINKS => return None,
                        Ok(text) => {
                            self.links.push((next, text.clone()));
                            self.follow(&text)?;
                        }
                        Err(error) if error.kind() == ErrorKind::InvalidInput => self.end = next,
                        Err(error) if error.kind() == ErrorKind::PermissionDenied => self.is_barred = true,
                        Err(_) => return None,
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Some(())
    }
}

/// The path without links, as far as it exists.
pub fn resolve(path: &Path) -> PathBuf {
    let resolved = |above: &Path| {
        Some(
            above
                .canonicalize()
                .ok()?
                .components()
                .chain(path.strip_prefix(above).ok()?.components())
                .collect(),
        )
    };
    path.ancestors().find_map(resolved).unwrap_or_else(|| path.to_owned())
}

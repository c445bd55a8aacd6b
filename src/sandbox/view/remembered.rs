//! The files that earlier runs had covered. A secret file is known by its name and its place, and an agent can rename
//! the directories above one. So each is followed to where it is when the run ends.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::base::dir::Dir;
use crate::config::Options;
use crate::sandbox::names::Format;

pub struct Remembered {
    /// Holds the list, which all projects share.
    directory: PathBuf,
    followed: Vec<(OwnedFd, Format)>,
}

impl Remembered {
    pub fn open() -> Result<Self> {
        Ok(Self {
            directory: Options::state_directory()?.join("homes").canonicalize()?,
            followed: Vec::new(),
        })
    }

    pub fn files(&self) -> BTreeMap<OsString, Format> {
        let bytes = fs::read(self.directory.join("covered")).unwrap_or_default();
        postcard::from_bytes(&bytes).unwrap_or_default()
    }

    pub fn follow(&mut self, path: &Path, format: Format) {
        let handle = Dir::holding(path).and_then(|(directory, name)| directory.handle(name));
        self.followed.extend(handle.map(|handle| (handle, format)));
    }

    pub fn save(self) -> Result<()> {
        if self.followed.is_empty() {
            return Ok(());
        }
        let lock = fs::File::open(&self.directory)?;
        lock.lock()?;
        let earlier = self.files();
        let mut files = earlier.clone();
        for (handle, format) in &self.followed {
            files.insert(fs::read_link(format!("/proc/self/fd/{}", handle.as_raw_fd()))?.into(), *format);
        }
        files.retain(|path, _| Path::new(path).try_exists().unwrap_or(true));
        if files != earlier {
            Dir::open(&self.directory)?.write("covered".as_ref(), &postcard::to_stdvec(&files)?)?;
        }
        Ok(())
    }
}

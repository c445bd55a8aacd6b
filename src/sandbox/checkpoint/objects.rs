//! The contents of files, cut into chunks that are stored once each, under their hash.
//!
//! A project may hold keys, so chunks are sealed: a search of the state directory finds none.

use std::collections::HashSet;
use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::base::crypto::{Hash, hash, random_text};
use crate::base::files::make_private_directory;
use crate::store::key::StoreKey;

const CHUNK: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Content(pub Vec<Hash>);

pub struct Objects {
    directory: PathBuf,
    key: StoreKey,
}

/// Tells a file that cannot be read, which is left out, from a store that cannot be written.
pub enum PutError {
    Source,
    Store(io::Error),
}

impl Objects {
    pub fn open(checkpoints: &Path) -> Result<Self> {
        let directory = checkpoints.join("objects");
        make_private_directory(&directory)?;
        Ok(Self { directory, key: StoreKey::read_or_make(&checkpoints.join("key"))? })
    }

    /// Also returns how many bytes were new.
    pub fn put(&self, mut source: impl Read) -> Result<(Content, u64), PutError> {
        let (mut chunks, mut added, mut chunk) = (Vec::new(), 0, Vec::new());
        while source.by_ref().take(CHUNK).read_to_end(&mut chunk).map_err(|_| PutError::Source)? > 0 {
            let id = hash([&chunk[..]]);
            added += self.put_chunk(&id, &chunk).map_err(PutError::Store)?;
            chunks.push(id);
            chunk.clear();
        }
        Ok((Content(chunks), added))
    }

    fn put_chunk(&self, id: &Hash, chunk: &[u8]) -> io::Result<u64> {
        let name = hex::encode(id);
        let path = self.directory.join(&name);
        // One that a crash has cut short is written again.
        if path.metadata().is_ok_and(|found| found.len() > chunk.len() as u64) {
            return Ok(0);
        }
        let sealed = self.key.seal(&name, chunk).map_err(io::Error::other)?;
        let draft = path.with_extension(random_text(8));
        fs::write(&draft, &sealed).and_then(|()| fs::rename(&draft, &path))?;
        Ok(sealed.len() as u64)
    }

    pub fn copy(&self, content: &Content, to: &mut impl Write) -> io::Result<()> {
        content.0.iter().try_for_each(|id| {
            let name = hex::encode(id);
            let chunk =
                fs::read(self.directory.join(&name)).ok().and_then(|it| self.key.open(&name, it).ok());
            to.write_all(&chunk.ok_or_else(|| io::Error::other("its copy in the checkpoint is damaged"))?)
        })
    }

    pub fn get(&self, content: &Content) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy(content, &mut bytes).map(|()| bytes)
    }

    pub fn size_of(&self, id: &Hash) -> u64 {
        self.directory.join(hex::encode(id)).metadata().map_or(0, |found| found.len())
    }

    pub fn free_space(&self) -> u64 {
        rustix::fs::statvfs(&self.directory).map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize))
    }

    pub fn keep_only(&self, kept: &HashSet<Hash>) -> io::Result<()> {
        for entry in fs::read_dir(&self.directory)? {
            let (entry, mut id) = (entry?, Hash::default());
            if hex::decode_to_slice(entry.file_name().as_encoded_bytes(), &mut id).is_err()
                || !kept.contains(&id)
            {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}

//! Messages between `run` and the first process in the namespaces: JSON, each behind its length.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

const LOST: &str = "the process that isolates the agent does not answer";

pub fn send(socket: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(message)?;
    let length = u32::try_from(json.len())?.to_ne_bytes();
    socket.write_all(&length).and_then(|()| socket.write_all(&json)).context(LOST)
}

pub fn receive<T: DeserializeOwned>(socket: &mut UnixStream) -> Result<T> {
    let mut length = [0; 4];
    socket.read_exact(&mut length).context(LOST)?;
    let mut json = vec![0; u32::from_ne_bytes(length) as usize];
    socket.read_exact(&mut json).context(LOST)?;
    Ok(serde_json::from_slice(&json)?)
}

//! Messages between `run` and the first process in the namespaces, each behind its length.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const LOST: &str = "the process that isolates the agent does not answer";

pub fn send(socket: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    let bytes = postcard::to_stdvec(message)?;
    let length = u32::try_from(bytes.len())?.to_ne_bytes();
    socket.write_all(&length).and_then(|()| socket.write_all(&bytes)).context(LOST)
}

pub fn receive<T: DeserializeOwned>(socket: &mut UnixStream) -> Result<T> {
    let mut length = [0; 4];
    socket.read_exact(&mut length).context(LOST)?;
    let mut bytes = vec![0; u32::from_ne_bytes(length) as usize];
    socket.read_exact(&mut bytes).context(LOST)?;
    Ok(postcard::from_bytes(&bytes)?)
}

pub fn send_descriptor(socket: &UnixStream, fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    Ok(sendmsg(socket, &[IoSlice::new(&[0])], &mut attached, SendFlags::NOSIGNAL).map(drop)?)
}

pub fn receive_descriptor(socket: &UnixStream) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut attached, RecvFlags::CMSG_CLOEXEC)
    })?;
    Ok(attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    }))
}

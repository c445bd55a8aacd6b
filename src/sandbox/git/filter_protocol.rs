//! The filter's side of git's long-running filter process, as in `gitattributes(5)`.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const MAX_PACKET: usize = 65_516;
const FLUSH: &[u8] = b"0000";

#[derive(Clone, Copy)]
pub enum Direction {
    ToDisk,
    ToGit,
}

/// Answers until git has ended. Where `convert` gives None, git's command fails.
pub fn serve(
    (mut input, mut output): (impl Read, impl Write),
    mut convert: impl FnMut(Direction, &Path, Vec<u8>) -> Option<Vec<u8>>,
) -> io::Result<()> {
    for answer in [["git-filter-server\n", "version=2\n"], ["capability=clean\n", "capability=smudge\n"]] {
        receive(&mut input)?;
        send(&mut output, answer.map(str::as_bytes))?;
    }
    loop {
        let lines = match receive(&mut input) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            lines => lines?,
        };
        let value = |key: &[u8]| lines.iter().find_map(|line| line.strip_prefix(key)?.strip_suffix(b"\n"));
        let direction =
            if value(b"command=") == Some(b"smudge") { Direction::ToDisk } else { Direction::ToGit };
        let path = OsStr::from_bytes(value(b"pathname=").unwrap_or_default());
        match convert(direction, path.as_ref(), receive(&mut input)?.concat()) {
            Some(content) => {
                send(&mut output, [&b"status=success\n"[..]])?;
                send(&mut output, content.chunks(MAX_PACKET))?;
                send(&mut output, [])?;
            }
            None => send(&mut output, [&b"status=error\n"[..]])?,
        }
    }
}

/// The packets up to the next flush.
fn receive(input: &mut impl Read) -> io::Result<Vec<Vec<u8>>> {
    let mut packets = Vec::new();
    loop {
        let mut length = [0; 4];
        input.read_exact(&mut length)?;
        if length == FLUSH {
            return Ok(packets);
        }
        let length =
            str::from_utf8(&length).ok().and_then(|it| usize::from_str_radix(it, 16).ok()?.checked_sub(4));
        let mut packet = vec![0; length.ok_or(ErrorKind::InvalidData)?];
        input.read_exact(&mut packet)?;
        packets.push(packet);
    }
}

fn send<'a>(output: &mut impl Write, packets: impl IntoIterator<Item = &'a [u8]>) -> io::Result<()> {
    for packet in packets {
        write!(output, "{:04x}", packet.len() + 4)?;
        output.write_all(packet)?;
    }
    output.write_all(FLUSH).and_then(|()| output.flush())
}

//! The longest that an uploaded recording can last. Its size does not show that, since silence takes almost no room,
//! and its header may be false. So its frames are counted, and the header counts only where it states more.
//!
//! A demuxer would give the header's figure, and allocate by it. This reads each byte a few times, and decodes nothing.

mod containers;
mod frames;

use self::containers::{mp4, ogg, webm};

/// None if the file has a codec or a layout that is not measured here.
pub fn most_seconds(file: &[u8]) -> Option<f64> {
    let file = after_tags(file);
    let seconds = match (file.get(..4).unwrap_or_default(), file.get(4..8).unwrap_or_default()) {
        (b"RIFF" | b"RF64" | b"BW64", _) => wav(file)?,
        (b"fLaC", _) => frames::flac_stream(file)?,
        (b"OggS", _) => ogg(file)?,
        (b"\x1A\x45\xDF\xA3", _) => webm(file)?,
        (_, b"ftyp" | b"moov" | b"mdat" | b"free" | b"wide" | b"skip") => mp4(file)?,
        // Of the formats that providers take, only MPEG audio has no signature.
        _ => frames::bare(file),
    };
    seconds.is_finite().then_some(seconds)
}

/// Without the ID3 tags that may come before any format.
fn after_tags(mut file: &[u8]) -> &[u8] {
    while let [b'I', b'D', b'3', _, _, flags, a, b, c, d, rest @ ..] = file {
        let size = [a, b, c, d].into_iter().fold(0, |size, byte| (size << 7) | usize::from(byte & 0x7F));
        let footer = if flags & 0x10 == 0 { 0 } else { 10 };
        let Some(after) = rest.get(size + footer..) else { break };
        file = after;
    }
    file
}

fn wav(file: &[u8]) -> Option<f64> {
    let mut at = 12;
    while file.get(at..at + 4).is_some_and(|name| name != b"fmt ") {
        at += 8 + little(file, at + 4, 4).unwrap_or(0).next_multiple_of(2) as usize;
    }
    let Some(format) = file.get(at + 8..) else {
        let names_a_codec = [b"fmt ", b"strf"].iter().any(|name| memchr::memmem::find(file, *name).is_some());
        return (!names_a_codec).then(|| frames::bare(file));
    };
    let codec = little(format, 0, 2)?;
    let bits = match if codec == 0xFFFE { little(format, 24, 2)? } else { codec } {
        // Integers and floats.
        1 | 3 => little(format, 14, 2)?.min(32),
        // A-law and mu-law.
        6 | 7 => 8,
        // ADPCM.
        2 | 0x11 => 2,
        0x50 | 0x55 => return Some(frames::bare(file)),
        _ => return None,
    };
    let by_samples = little(format, 2, 2)? * little(format, 4, 4)? * bits / 8;
    let stated = little(format, 8, 4).filter(|rate| *rate > 0).unwrap_or(by_samples);
    Some(file.len() as f64 / by_samples.min(stated) as f64)
}

/// The big-endian number of `length` bytes at `at`.
fn big(bytes: &[u8], at: usize, length: usize) -> Option<u64> {
    Some(bytes.get(at..)?.get(..length)?.iter().fold(0, |number, byte| (number << 8) | u64::from(*byte)))
}

fn little(bytes: &[u8], at: usize, length: usize) -> Option<u64> {
    Some(bytes.get(at..)?.get(..length)?.iter().rfold(0, |number, byte| (number << 8) | u64::from(*byte)))
}

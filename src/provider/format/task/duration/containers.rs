//! The audio frames in Ogg, WebM and MP4 files.

use memchr::memmem;

use super::frames::{LONGEST_OPUS_PACKET, aac_frame, flac_stream, opus_packet};
use super::{big, little};

const MAX_TRACKS: usize = 32;

fn add_track<T>(tracks: &mut Vec<T>, track: T) -> Option<()> {
    (tracks.len() < MAX_TRACKS).then(|| tracks.push(track))
}

struct OggStream {
    serial: u64,
    rate: f64,
    /// The longest packet, unless each says how long it is.
    packet: Option<f64>,
    counted: f64,
    stated: f64,
}

pub fn ogg(file: &[u8]) -> Option<f64> {
    let (mut streams, mut end) = (Vec::new(), 0);
    for at in memmem::find_iter(file, b"OggS\0") {
        // A decoder that rejects a page would find one that is hidden in it.
        let page = file.get(at..).filter(|_| at >= end)?;
        let Some(sizes) = page.get(26).and_then(|count| page.get(27..27 + usize::from(*count))) else {
            break;
        };
        let (flags, serial, mut data) = (*page.get(5)?, little(page, 14, 4)?, 27 + sizes.len());
        if flags & 2 != 0 {
            let (rate, packet, counted) = match page.get(data..)? {
                head if head.starts_with(b"OpusHead") => (48_000, None, 0.0),
                head if head.starts_with(b"\x01vorbis") => {
                    let (rate, block) = (little(head, 12, 4)?, 1 << (head.get(28)? >> 4));
                    (rate, Some(f64::from(block) / 2.0 / rate as f64), 0.0)
                }
                head if head.starts_with(b"\x7FFLAC") && streams.is_empty() => {
                    (big(head, 27, 3)? >> 4, Some(0.0), flac_stream(head.get(9..)?)?)
                }
                _ => return None,
            };
            add_track(&mut streams, OggStream { serial, rate: rate as f64, packet, counted, stated: 0.0 })?;
        }
        let stream = streams.iter_mut().rfind(|stream| stream.serial == serial)?;
        let position = little(page, 6, 8).filter(|position| *position != u64::MAX).unwrap_or(0);
        stream.stated = stream.stated.max(position as f64 / stream.rate);
        let mut starts_packet = flags & 1 == 0;
        for size in sizes.iter().map(|size| usize::from(*size)) {
            if starts_packet {
                let start = page.get(data..data + size).unwrap_or_default();
                stream.counted += stream.packet.unwrap_or_else(|| opus_packet(start));
            }
            (starts_packet, data) = (size < 255, data + size);
        }
        end = at + data;
    }
    streams.iter().map(|stream| stream.counted.max(stream.stated)).reduce(|sum, one| sum + one)
}

pub fn webm(file: &[u8]) -> Option<f64> {
    /// Segment, Info, Tracks, Cluster and BlockGroup. A live recording does not state their sizes.
    const PARENTS: [u64; 5] = [0x1853_8067, 0x1549_A966, 0x1654_AE6B, 0x1F43_B675, 0xA0];
    // The number of each track, and whether it has sound.
    let mut tracks: Vec<(u64, bool)> = Vec::new();
    let (mut rest, mut counted, mut stated, mut nanos_per_tick) = (file, 0.0, 0.0_f64, 1e6);
    while rest.len() > 1 {
        let (id_length, _) = variable_integer(rest)?;
        let (size_length, size) = variable_integer(rest.get(id_length..)?)?;
        let (id, after) = (big(rest, 0, id_length)?, rest.get(id_length + size_length..)?);
        let (content, next) = after.split_at_checked(size as usize).unwrap_or((after, &[]));
        let number = || big(content, 0, content.len());
        rest = next;
        match id {
            _ if PARENTS.contains(&id) => rest = after,
            // TrackEntry, TrackNumber and CodecID.
            0xAE => (rest, ()) = (after, add_track(&mut tracks, (0, true))?),
            0xD7 => tracks.last_mut()?.0 = number()?,
            0x86 if content.starts_with(b"A_") && !content.starts_with(b"A_OPUS") => return None,
            0x86 => tracks.last_mut()?.1 = content.starts_with(b"A_"),
            // ContentEncodings: the frames are compressed once more.
            0x6D80 => return None,
            // TimestampScale, Duration and a cluster's Timestamp.
            0x2A_D7B1 => nanos_per_tick = number()? as f64,
            0x4489 if content.len() == 4 => stated = stated.max(f32::from_bits(number()? as u32).into()),
            0x4489 => stated = stated.max(f64::from_bits(number()?)),
            0xE7 => stated = stated.max(number()? as f64),
            // SimpleBlock and Block.
            0xA3 | 0xA1 => {
                let (length, track) = variable_integer(content)?;
                let (flags, packet) = content.get(length + 2..)?.split_first()?;
                if tracks.contains(&(track, true)) {
                    counted += match flags & 6 {
                        0 => opus_packet(packet),
                        _laced => (f64::from(*packet.first()?) + 1.0) * LONGEST_OPUS_PACKET,
                    };
                }
            }
            _ => {}
        }
    }
    (counted > 0.0).then(|| (stated * nanos_per_tick / 1e9).max(counted))
}

/// Its length and its value.
fn variable_integer(bytes: &[u8]) -> Option<(usize, u64)> {
    let length = Some(bytes.first()?.leading_zeros() as usize + 1).filter(|length| *length <= 8)?;
    Some((length, big(bytes, 0, length)? & ((1 << (7 * length)) - 1)))
}

#[derive(Default)]
struct Mp4Track<'a> {
    id: u64,
    has_sound: bool,
    description: &'a [u8],
    frames: u64,
}

pub fn mp4(file: &[u8]) -> Option<f64> {
    let mut tracks: Vec<Mp4Track<'_>> = Vec::new();
    let (mut rest, mut stated, mut fragment_of) = (file, 0.0_f64, 0);
    while let (Some(size), Some(name)) = (big(rest, 0, 4), rest.get(4..8)) {
        let (header, size) = match size {
            0 => (8, rest.len()),
            1 => (16, big(rest, 8, 8)? as usize),
            size => (8, size as usize),
        };
        let (content, after) = (rest.get(header..size.min(rest.len()))?, rest.get(header..)?);
        // Version 1 of a header has times of eight bytes.
        let width = if content.first() == Some(&1) { 8 } else { 4 };
        rest = rest.get(size..).unwrap_or_default();
        match name {
            b"moov" | b"edts" | b"mdia" | b"minf" | b"stbl" | b"moof" | b"traf" => rest = after,
            b"trak" => (rest, ()) = (after, add_track(&mut tracks, Mp4Track::default())?),
            b"mvhd" | b"mdhd" => {
                let (scale, ticks) = (big(content, 4 + 2 * width, 4)?, big(content, 8 + 2 * width, width)?);
                let is_unknown = ticks == u64::MAX >> (64 - 8 * width);
                stated = stated.max(if is_unknown { 0.0 } else { ticks as f64 / scale as f64 });
            }
            // A longer edit list can play the same frames many times.
            b"elst" if big(content, 4, 4)? > 2 => return None,
            b"tkhd" => tracks.last_mut()?.id = big(content, 4 + 2 * width, 4)?,
            b"hdlr" => tracks.last_mut()?.has_sound |= content.get(8..12)? == b"soun",
            b"stsd" => tracks.last_mut()?.description = content,
            b"stsz" | b"stz2" => tracks.last_mut()?.frames += big(content, 8, 4)?,
            b"tfhd" => fragment_of = big(content, 4, 4)?,
            b"trun" => tracks.iter_mut().find(|track| track.id == fragment_of)?.frames += big(content, 4, 4)?,
            _ => {}
        }
    }
    tracks.retain(|track| track.has_sound);
    let each = tracks.iter().map(|track| Some(track.frames as f64 * mp4_frame(track.description)?));
    each.sum::<Option<f64>>().filter(|counted| *counted > 0.0).map(|counted| counted.max(stated))
}

/// The longest frame of a track with this sample description.
fn mp4_frame(description: &[u8]) -> Option<f64> {
    let settings = description.get(16..).filter(|_| big(description, 4, 4) == Some(1))?;
    let in_box = |name: &[u8]| settings.get(memmem::find(settings, name)? + 8..);
    match description.get(12..16)? {
        b"Opus" => Some(LONGEST_OPUS_PACKET),
        b"alac" => in_box(b"alac").and_then(|alac| Some(big(alac, 0, 4)? as f64 / big(alac, 20, 4)? as f64)),
        b"mp4a" => {
            let stream = descriptor(in_box(b"esds")?, 3).filter(|stream| big(stream, 2, 1) < Some(0x20))?;
            let decoder = descriptor(stream.get(3..)?, 4).filter(|decoder| decoder.first() == Some(&0x40))?;
            let config = big(descriptor(decoder.get(13..)?, 5)?, 0, 2)?;
            // Main, LC and the two kinds of HE-AAC.
            aac_frame(config >> 7).filter(|_| matches!(config >> 11, 1 | 2 | 5 | 29))
        }
        _ => None,
    }
}

/// What follows the tag and the length.
fn descriptor(bytes: &[u8], tag: u8) -> Option<&[u8]> {
    let rest = bytes.strip_prefix(&[tag])?;
    rest.get(rest.iter().take(4).position(|byte| byte & 0x80 == 0)? + 1..)
}

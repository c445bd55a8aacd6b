//! How long the frames of each codec last.

use super::big;

/// 8 kbit/s, the lowest rate of MPEG audio.
const LEAST_MPEG_BYTES_PER_SECOND: f64 = 1000.0;
/// Assumed for FLAC frames that have no stream header.
const LEAST_USUAL_RATE: u64 = 8000;
pub const LONGEST_OPUS_PACKET: f64 = 0.12;
const AAC_RATES: [u64; 13] =
    [96_000, 88_200, 64_000, 48_000, 44_100, 32_000, 24_000, 22_050, 16_000, 12_000, 11_025, 8000, 7350];

/// Frames with no container. Whatever is not a frame counts as MPEG audio at its lowest rate.
pub fn bare(file: &[u8]) -> f64 {
    let (mut rest, mut seconds, mut stated) = (file, 0.0, None);
    while !rest.is_empty() {
        let frame = mpeg_frame(rest).or_else(|| adts_frame(rest));
        if let Some((_, each)) = frame {
            stated.get_or_insert_with(|| stated_frames(rest).unwrap_or(0) as f64 * each);
        }
        let (length, lasts) = frame.unwrap_or((1, 1.0 / LEAST_MPEG_BYTES_PER_SECOND));
        (rest, seconds) = (rest.get(length..).unwrap_or_default(), seconds + lasts);
    }
    flac_frames(file, LEAST_USUAL_RATE).max(seconds).max(stated.unwrap_or(0.0))
}

/// What an MP3's first frame says of the others.
fn stated_frames(first: &[u8]) -> Option<u64> {
    let at = first.windows(4).take(48).position(|name| name == b"Xing" || name == b"Info")?;
    big(first, at + 8, 4).filter(|_| first.get(at + 7).is_some_and(|flags| flags & 1 == 1))
}

/// The bytes and the seconds of the layer II or III frame that starts here.
fn mpeg_frame(bytes: &[u8]) -> Option<(usize, f64)> {
    const MPEG_1: [usize; 14] = [32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320];
    const MPEG_2: [usize; 14] = [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160];
    const LAYER_2: [usize; 14] = [32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384];
    let [0xFF, kind, rates, ..] = *bytes else { return None };
    let (kilobits, samples, divisor) = match kind & 0xFE {
        0xFC => (LAYER_2, 1152, 1),
        0xF4 => (MPEG_2, 1152, 2),
        0xFA => (MPEG_1, 1152, 1),
        0xF2 => (MPEG_2, 576, 2),
        0xE2 => (MPEG_2, 576, 4),
        _ => return None,
    };
    let kilobits = kilobits.get(usize::from(rates >> 4).checked_sub(1)?)?;
    let rate = [44_100, 48_000, 32_000].get(usize::from((rates >> 2) & 3))? / divisor;
    let padding = usize::from((rates >> 1) & 1);
    Some((samples * kilobits * 125 / rate + padding, samples as f64 / rate as f64))
}

fn adts_frame(bytes: &[u8]) -> Option<(usize, f64)> {
    let [0xFF, 0xF0 | 0xF1 | 0xF8 | 0xF9, rates, _, _, _, last, ..] = *bytes else { return None };
    let length = Some((big(bytes, 3, 3)? >> 5) & 0x1FFF).filter(|length| *length >= 7)?;
    Some((length as usize, aac_frame(u64::from(rates >> 2))? * f64::from((last & 3) + 1)))
}

/// The low four bits of `index` name the sample rate.
pub fn aac_frame(index: u64) -> Option<f64> {
    Some(1024.0 / *AAC_RATES.get((index & 0xF) as usize)? as f64)
}

pub fn opus_packet(packet: &[u8]) -> f64 {
    let Some(first) = packet.first() else { return LONGEST_OPUS_PACKET };
    let millis = match usize::from(first >> 3) {
        config @ 0..12 => [10.0, 20.0, 40.0, 60.0][config % 4],
        config @ 12..16 => [10.0, 20.0][config % 2],
        config => [2.5, 5.0, 10.0, 20.0][config % 4],
    };
    let frames = match first & 3 {
        0 => 1,
        1 | 2 => 2,
        _ => packet.get(1).map_or(u8::MAX, |count| count & 0x3F),
    };
    LONGEST_OPUS_PACKET.min(millis * f64::from(frames) / 1000.0)
}

/// `stream` starts with `fLaC`.
pub fn flac_stream(stream: &[u8]) -> Option<f64> {
    let info = big(stream, 18, 8)?;
    let (rate, samples) = (Some(info >> 44).filter(|rate| *rate > 0)?, info & ((1 << 36) - 1));
    Some(flac_frames(stream, rate).max(samples as f64 / rate as f64))
}

/// A frame does not state its size, so every header counts, wherever it is.
fn flac_frames(stream: &[u8], stream_rate: u64) -> f64 {
    memchr::memchr_iter(0xFF, stream).filter_map(|at| flac_frame(stream.get(at..)?, stream_rate)).sum()
}

fn flac_frame(bytes: &[u8], stream_rate: u64) -> Option<f64> {
    const RATES: [u64; 11] =
        [88_200, 176_400, 192_000, 8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000];
    let [0xFF, 0xF8 | 0xF9, codes, _, number, ..] = *bytes else { return None };
    // The frame's number is coded like UTF-8.
    let mut end = 4 + number.leading_ones().max(1) as usize;
    let mut next = |length| {
        end += length;
        big(bytes, end - length, length)
    };
    let samples = match codes >> 4 {
        0 => return None,
        1 => 192,
        code @ 2..=5 => 144 << code,
        6 => next(1)? + 1,
        7 => next(2)? + 1,
        code => 1 << code,
    };
    let rate = match codes & 0xF {
        0 => stream_rate,
        12 => next(1)? * 1000,
        13 => next(2)?,
        14 => next(2)? * 10,
        code => *RATES.get(usize::from(code) - 1)?,
    };
    let step = |crc: u8, _| if crc & 0x80 == 0 { crc << 1 } else { (crc << 1) ^ 7 };
    let crc = bytes.get(..=end)?.iter().fold(0, |crc, byte| (0..8).fold(crc ^ byte, step));
    (crc == 0 && rate > 0).then(|| samples as f64 / rate.min(stream_rate) as f64)
}

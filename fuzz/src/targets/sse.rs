//! Server-sent events are the same however they arrive, and say to every client what they say to Tollgate.

use tollgate::provider::sse::{Event, Splitter, TooLarge};

use super::cuts::chunks;

pub fn check(input: &[u8]) {
    assert_eq!(split(&chunks(input), 40), split(&[input], 40));
    let events = split(&chunks(input), usize::MAX).unwrap();
    assert_eq!(Ok(&events), split(&[input], usize::MAX).as_ref());
    assert_eq!(events.iter().flat_map(|event| event.raw.to_vec()).collect::<Vec<_>>(), input);

    let passed: Vec<_> = events.into_iter().map_while(|event| event.unambiguous().ok()).collect();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let judged = passed.iter().map(|event| (text(event.name().unwrap_or_default()), text(&event.data())));
    let judged: Vec<_> = judged.filter(|(_, data)| !data.is_empty()).collect();
    let sent: String = passed.iter().map(|event| text(&event.raw)).collect();
    for drops_marks in [false, true] {
        assert_eq!(as_a_client_reads(&sent, drops_marks), judged);
    }
}

fn split(chunks: &[&[u8]], limit: usize) -> Result<Vec<Event>, TooLarge> {
    let (mut splitter, mut events) = (Splitter::new(limit), Vec::new());
    for chunk in chunks {
        splitter.push(chunk);
        while let Some(event) = splitter.next_event()? {
            events.push(event);
        }
    }
    // Until the next byte comes, a closing CR may be half of a line end.
    events.push(splitter.take_rest());
    Ok(events)
}

/// Names and data by the HTML standard, with an unfinished last event too.
fn as_a_client_reads(stream: &str, drops_marks: bool) -> Vec<(String, String)> {
    let (mut events, mut name, mut data) = (Vec::new(), "", Vec::new());
    let stream = stream.replace("\r\n", "\n");
    for line in stream.split(['\r', '\n']).chain([""]) {
        let line = line.strip_prefix('\u{feff}').filter(|_| drops_marks).unwrap_or(line);
        let (field, value) = line.split_once(':').unwrap_or((line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value);
        match field {
            "event" => name = value,
            "data" => data.push(value),
            _ if line.is_empty() => {
                events.push((std::mem::take(&mut name).to_owned(), std::mem::take(&mut data).join("\n")));
            }
            _ => {}
        }
    }
    events.retain(|(_, data)| !data.is_empty());
    events
}

//! The gateway's resident memory and open descriptors, once a second.

use std::time::Duration;

use crate::traffic::Traffic;

/// What may be gained, between medians, and still count as flat.
const SLACK_KIB: usize = 2048;
const SLACK_DESCRIPTORS: usize = 4;

#[derive(Default)]
pub struct Samples {
    kib: Vec<usize>,
    descriptors: Vec<usize>,
}

impl Samples {
    /// Prints a line for each minute.
    pub async fn take(traffic: &Traffic, minutes: u64) -> Self {
        let (process, mut samples) = (&traffic.gate.server.process, Self::default());
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        println!("minute  requests  RSS in MiB (median, most)  descriptors (median, most)");
        for minute in 1..=minutes {
            for _ in 0..60 {
                seconds.tick().await;
                samples.kib.push(process.memory("VmRSS"));
                samples.descriptors.push(process.descriptors());
            }
            let [kib, descriptors] = [&samples.kib, &samples.descriptors].map(|all| {
                let latest = &all[all.len() - 60..];
                [median(latest), *latest.iter().max().unwrap()]
            });
            let ([usual, most], requests) = (kib.map(|kib| kib as f64 / 1024.0), traffic.requests.get());
            println!(
                "{minute:6}  {requests:8}  {usual:18.1} {most:6.1}  {:19} {:6}",
                descriptors[0], descriptors[1]
            );
        }
        samples
    }

    /// The first two fifths are the warm-up. The last fifth is compared with the third.
    pub fn assert_flat(&self) {
        let measures =
            [("KiB resident", &self.kib, SLACK_KIB), ("descriptors", &self.descriptors, SLACK_DESCRIPTORS)];
        let are_flat = measures.map(|(what, all, slack)| {
            let fifths: Vec<_> = all.chunks(all.len() / 5).map(median).collect();
            println!(
                "{what}: {} after the warm-up, {} at the end; {slack} more are allowed",
                fifths[2], fifths[4]
            );
            fifths[4] <= fifths[2] + slack
        });
        assert_eq!(are_flat, [true; 2], "memory and descriptors must both be flat");
    }
}

fn median(samples: &[usize]) -> usize {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted[sorted.len() / 2]
}

//! The figures and the targets, as Markdown.

use std::fmt::{self, Display, Formatter};

use crate::proxy::Kind;

#[derive(Default)]
pub struct Report {
    figures: Vec<Figure>,
    targets: Vec<Target>,
}

/// One measure, with a sample for each proxy and round.
#[derive(Clone)]
pub struct Figure {
    name: String,
    unit: &'static str,
    samples: Vec<(Kind, f64)>,
}

struct Target {
    measure: String,
    /// What follows a number: "× nginx" or " KiB".
    unit: String,
    limit: f64,
    /// The limit is the least, and not the most.
    is_floor: bool,
    measured: f64,
}

impl Figure {
    pub fn new(name: impl Into<String>, unit: &'static str) -> Self {
        Self { name: name.into(), unit, samples: Vec::new() }
    }

    pub fn add(&mut self, kind: Kind, sample: f64) {
        eprintln!("  {}, {}: {} {}", self.name, kind.name(), rounded(sample), self.unit);
        self.samples.push((kind, sample));
    }

    pub fn median(&self, kind: Kind) -> Option<f64> {
        median(self.of(kind).collect())
    }

    fn of(&self, kind: Kind) -> impl Iterator<Item = f64> {
        self.samples.iter().filter(move |(of, _)| *of == kind).map(|(_, sample)| *sample)
    }

    fn cell(&self, kind: Kind) -> Option<String> {
        let median = rounded(self.median(kind)?);
        let (min, max) = (self.of(kind).reduce(f64::min)?, self.of(kind).reduce(f64::max)?);
        Some(match self.of(kind).count() {
            1 => median,
            _ => format!("{median} ({}–{})", rounded(min), rounded(max)),
        })
    }
}

/// A target is left out if a proxy that it needs was.
impl Report {
    pub fn show(&mut self, figure: &Figure) {
        if !figure.samples.is_empty() {
            self.figures.push(figure.clone());
        }
    }

    pub fn at_most(&mut self, figure: &Figure, limit: f64) {
        self.target(figure, format!(" {}", figure.unit), limit, Some(1.0));
    }

    pub fn against_peer(&mut self, figure: &Figure, factor: f64, peer: Kind) {
        self.target(figure, format!("× {}", peer.name()), factor, figure.median(peer));
    }

    /// Against another figure of Tollgate's.
    pub fn against(&mut self, figure: &Figure, factor: f64, base: &Figure, base_name: &str) {
        self.target(figure, format!("× {base_name}"), factor, base.median(Kind::Tollgate));
    }

    /// In its own unit, or as a share of another figure of Tollgate's, which has this name.
    pub fn at_least(&mut self, figure: &Figure, limit: f64, of: Option<(&Figure, &str)>) {
        let before = self.targets.len();
        match of {
            Some((base, name)) => self.against(figure, limit, base, name),
            None => self.at_most(figure, limit),
        }
        self.targets.iter_mut().skip(before).for_each(|target| target.is_floor = true);
    }

    fn target(&mut self, figure: &Figure, unit: String, limit: f64, base: Option<f64>) {
        if let Some((own, base)) = figure.median(Kind::Tollgate).zip(base) {
            // A base that noise took to zero or below must not pass for a target met.
            let measured = if base > 0.0 { own / base } else { f64::NAN };
            self.targets.push(Target {
                measure: figure.name.clone(),
                unit,
                limit,
                is_floor: false,
                measured,
            });
        }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let measured = |kind: &&Kind| self.figures.iter().any(|figure| figure.median(**kind).is_some());
        let kinds: Vec<_> = Kind::ALL.iter().filter(measured).collect();
        let names: Vec<_> = kinds.iter().map(|kind| kind.name()).collect();
        writeln!(f, "| Measure | {} |\n|---|{}", names.join(" | "), "---|".repeat(kinds.len()))?;
        for figure in &self.figures {
            let cells: Vec<_> = kinds.iter().map(|kind| figure.cell(**kind).unwrap_or_default()).collect();
            writeln!(f, "| {}, {} | {} |", figure.name, figure.unit, cells.join(" | "))?;
        }

        writeln!(f, "\n| Measure | Target | Measured | |\n|---|---|---|---|")?;
        for Target { measure, unit, limit, is_floor, measured } in &self.targets {
            let (bound, is_met) =
                if *is_floor { ("least", measured >= limit) } else { ("most", measured <= limit) };
            let result = if is_met { "met" } else { "**missed**" };
            writeln!(
                f,
                "| {measure} | at {bound} {limit}{unit} | {}{unit} | {result} |",
                rounded(*measured)
            )?;
        }
        writeln!(f)
    }
}

pub fn median(mut samples: Vec<f64>) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    let last = samples.len().checked_sub(1)?;
    Some(samples[last / 2].midpoint(samples[last.div_ceil(2)]))
}

/// With thousands separated.
pub fn counted(count: usize) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", counted(count / 1000), count % 1000),
    }
}

/// To about three digits.
fn rounded(value: f64) -> String {
    match value.abs() {
        ..0.1 => format!("{value:.3}"),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

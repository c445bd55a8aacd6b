//! `tollgate spend`.

use anyhow::{Result, ensure};

use super::output::{Output, print};
use crate::audit::name_of;
use crate::base::clock::{Timestamp, parse_time};
use crate::base::money::Money;
use crate::base::text::{shorten, visible};
use crate::config::Options;
use crate::control::Control;
use crate::report::spend::budgets::BudgetUse;
use crate::report::spend::csv;
use crate::report::spend::query::{Field, MAX_ROWS, Query, Report, Row, Sums};

const MAX_CELL: usize = 80;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tollgate spend --by owner --by model --since 7d\n  \
                        tollgate spend --by label:team --by month --csv > spend.csv")]
pub struct Args {
    /// Split it by owner, model, provider, project, profile, label, label:KEY, run, root, day or month
    #[arg(long, value_name = "FIELD", value_delimiter = ',')]
    by: Vec<Field>,
    /// From this time on: a date in UTC, RFC 3339, or how long ago
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Give only what is left of each daily and monthly budget
    #[arg(long, conflicts_with_all = ["by", "since", "until"])]
    budgets: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

pub async fn execute(args: Args, options: Options, output: Output) -> Result<u8> {
    ensure!(!(args.csv && output.json), "choose one of --csv and --json");
    let config = options.load()?;
    let control = Control::open(&options, &config).await?;
    if args.budgets {
        let budgets = control.budgets(config).await?;
        return match args.csv {
            true => print(csv::of_budgets(&budgets).trim_end()).map(|()| 0),
            false if budgets.is_empty() => {
                output.show(&budgets, |_| "No daily or monthly budget applies.".into())
            }
            false => output.show(&budgets, |budgets| budget_table(budgets)),
        };
    }

    let query = Query::new(args.by, args.since, args.until, MAX_ROWS).map_err(anyhow::Error::msg)?;
    let by = query.by.clone();
    let report = control.spend(query).await?;
    for (flag, asked, taken) in [("since", args.since, report.since), ("until", args.until, report.until)] {
        if let Some(taken) = taken.filter(|taken| Some(*taken) != asked) {
            tracing::info!("spend that old is kept by the day, so --{flag} is taken as {taken}");
        }
    }
    if args.csv {
        return print(csv::of_report(&report, &by).trim_end()).map(|()| 0);
    }
    let budgets = if output.json { Vec::new() } else { control.budgets(config).await? };
    let rows: Vec<_> = report.rows.iter().chain(&report.rest).collect();
    output.show(&rows, |_| format!("{}\n{}", spend_table(&report, &by), budget_table(&budgets)))
}

fn spend_table(report: &Report, by: &[Field]) -> String {
    let total = &report.total.sums;
    if *total == Sums::default() {
        let is_bounded = report.since.or(report.until).is_some();
        return if is_bounded { "Nothing was spent in that time.\n" } else { "Nothing has been spent.\n" }
            .into();
    }
    let rows: Vec<_> =
        report.rows.iter().chain(&report.rest).chain(by.first().map(|_| &report.total)).collect();
    let mut columns = Vec::new();
    for (at, field) in by.iter().map(Field::to_string).enumerate() {
        let name = |row: &&Row| match row.fields.get(&field) {
            Some(value) => value.as_str().unwrap_or("-").to_owned(),
            None => if at == 0 { "TOTAL" } else { "" }.to_owned(),
        };
        columns.push(text_column(&field.to_uppercase(), rows.iter().map(name)));
    }
    let counts =
        |head, count: fn(&Sums) -> i64| figure_column(head, rows.iter().map(|row| grouped(count(&row.sums))));
    let amounts =
        |head, amount: fn(&Sums) -> Money| money_column(head, rows.iter().map(|row| amount(&row.sums)));
    columns.extend([counts("CALLS", |it| it.calls), amounts("SPENT", |it| it.spent_usd)]);
    let mut notes = String::new();
    if total.estimated_usd > Money::ZERO {
        columns.push(amounts("ESTIMATED", |it| it.estimated_usd));
        notes += "ESTIMATED is the part of SPENT that was charged with no final usage.\n";
    }
    if total.notional_usd > Money::ZERO {
        columns.push(amounts("NOTIONAL", |it| it.notional_usd));
        notes += "NOTIONAL is what calls on a subscription would have cost. ";
        notes += &match total.notional_spent_usd {
            Money::ZERO => "None of it is in SPENT.\n".to_owned(),
            part => format!("SPENT has {part} of it, from runs whose budget was set.\n"),
        };
    }
    let share = |row: &&Row| row.cache_share.map_or("-".into(), |share| format!("{:.0}%", share * 100.0));
    columns.extend([
        counts("TOKENS IN", |it| it.input_tokens),
        figure_column("CACHED", rows.iter().map(share)),
        counts("TOKENS OUT", |it| it.output_tokens),
    ]);
    if by.is_empty() {
        notes += "Split it with --by owner, model, provider, project, profile, label, run or day.\n";
    }
    side_by_side(&columns) + if notes.is_empty() { "" } else { "\n" } + &notes
}

fn budget_table(budgets: &[BudgetUse]) -> String {
    if budgets.is_empty() {
        return String::new();
    }
    let amounts = |head, amount: fn(&BudgetUse) -> Money| money_column(head, budgets.iter().map(amount));
    side_by_side(&[
        text_column("BUDGET OF", budgets.iter().map(|it| it.of.clone())),
        text_column("PERIOD", budgets.iter().map(|it| format!("{} ({})", name_of(&it.kind), it.period))),
        amounts("AMOUNT", |it| it.budget_usd),
        amounts("SPENT", |it| it.spent_usd),
        amounts("RESERVED", |it| it.reserved_usd),
        amounts("LEFT", |it| it.remaining_usd),
    ])
}

/// This and the next two give a heading and its cells, all of one width.
fn text_column(head: &str, cells: impl Iterator<Item = String>) -> Vec<String> {
    let fit = |cell: String| shorten(&visible(&cell), MAX_CELL).into_owned();
    let cells: Vec<_> = [head.to_owned()].into_iter().chain(cells).map(fit).collect();
    let width = widest(&cells);
    cells.iter().map(|cell| format!("{cell:width$}")).collect()
}

fn figure_column(head: &str, cells: impl Iterator<Item = String>) -> Vec<String> {
    let cells: Vec<_> = [head.to_owned()].into_iter().chain(cells).collect();
    let width = widest(&cells);
    cells.iter().map(|cell| format!("{cell:>width$}")).collect()
}

/// The decimal points are one above the other.
fn money_column(head: &str, amounts: impl Iterator<Item = Money>) -> Vec<String> {
    let cells: Vec<_> = amounts.map(|amount| amount.to_string()).collect();
    let decimals = |cell: &String| cell.split_once('.').map_or(0, |(_, decimals)| decimals.len());
    let most = cells.iter().map(decimals).max().unwrap_or(0);
    figure_column(head, cells.iter().map(|cell| format!("{cell}{}", " ".repeat(most - decimals(cell)))))
}

fn widest(cells: &[String]) -> usize {
    cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0)
}

fn side_by_side(columns: &[Vec<String>]) -> String {
    let line = |at: usize| columns.iter().map(|column| column[at].as_str()).collect::<Vec<_>>().join("  ");
    (0..columns.first().map_or(0, Vec::len)).map(|at| format!("{}\n", line(at).trim_end())).collect()
}

/// `1,234,567`.
fn grouped(count: i64) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", grouped(count / 1000), count % 1000) }
}

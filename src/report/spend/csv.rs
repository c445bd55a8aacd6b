//! Reports as CSV (RFC 4180) that a spreadsheet can open safely.

use super::budgets::BudgetUse;
use super::query::{Field, Report, Row};
use crate::audit::name_of;
use crate::base::money::Money;
use crate::base::text::visible;

const SUMS: [&str; 10] = [
    "calls",
    "spent_usd",
    "estimated_usd",
    "notional_usd",
    "notional_spent_usd",
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
    "cache_share",
];
/// Spreadsheets take a cell that starts with one of these for a formula.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

pub fn of_report(report: &Report, by: &[Field]) -> String {
    let head = by.iter().map(Field::to_string).chain(SUMS.map(String::from));
    let row = |Row { fields, sums, cache_share }: &Row| {
        let names = fields.values().map(|value| value.as_str().unwrap_or_default().to_owned());
        let amounts = [sums.spent_usd, sums.estimated_usd, sums.notional_usd, sums.notional_spent_usd];
        let tokens = [sums.input_tokens, sums.cache_read_tokens, sums.cache_write_tokens, sums.output_tokens];
        line(
            (names.chain([sums.calls.to_string()]).chain(amounts.map(Money::exact)))
                .chain(tokens.map(|count| count.to_string()))
                .chain([cache_share.map(|share| share.to_string()).unwrap_or_default()]),
        )
    };
    line(head) + &report.rows.iter().chain(&report.rest).map(row).collect::<String>()
}

pub fn of_budgets(budgets: &[BudgetUse]) -> String {
    let head = ["kind", "of", "period", "budget_usd", "spent_usd", "reserved_usd", "remaining_usd"];
    let row = |budget: &BudgetUse| {
        let amounts = [budget.budget_usd, budget.spent_usd, budget.reserved_usd, budget.remaining_usd];
        let names = [name_of(&budget.kind), budget.of.clone(), budget.period.clone()];
        line(names.into_iter().chain(amounts.map(Money::exact)))
    };
    line(head.map(String::from)) + &budgets.iter().map(row).collect::<String>()
}

fn line(cells: impl IntoIterator<Item = String>) -> String {
    cells.into_iter().map(|text| cell(&text)).collect::<Vec<_>>().join(",") + "\n"
}

/// A `'` goes before whatever would start a formula. That includes what follows a separator within the text: a
/// spreadsheet that is set to another separator does not see the quotes around it.
fn cell(text: &str) -> String {
    let (mut safe, mut is_at_start) = (String::new(), true);
    for c in visible(text).chars() {
        safe.extend((is_at_start && FORMULA_STARTS.contains(&c)).then_some('\''));
        safe.push(c);
        is_at_start = matches!(c, ',' | ';') || (is_at_start && matches!(c, ' ' | '"'));
    }
    if safe.contains([',', ';', '"']) { format!("\"{}\"", safe.replace('"', "\"\"")) } else { safe }
}

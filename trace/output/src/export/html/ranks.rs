//! Which rank waits for which, as a bar for each rank that has a part for each rank it waits for.

use std::io::{self, Write};

use itertools::Itertools;
use profd_analysis::aggregates::Aggregates;

use super::bars::{self, Part, duration};
use crate::report::html::{self, text};
use crate::report::table::Table;

const MAX_BARS: usize = 32;
/// So many of the ranks that are waited for have a colour of their own.
const MAX_AWAITED: usize = 6;

const HEADINGS: [(&str, &str); 7] = [
    ("step_ns", "its mean step"),
    ("waited_ns", "it waited for others, in all"),
    ("total_ns", "others waited for it, in all"),
    ("count", "times it came last"),
    ("collectives", "times the ranks met"),
    ("extra_ns", "its extra time in a step"),
    ("text", "what it spends that on"),
];

pub fn write(
    aggregates: &Aggregates<'_>,
    mut table: Table,
    out: &mut impl Write,
) -> io::Result<()> {
    if aggregates.waits_for.is_empty() {
        let why = match aggregates.arrivals.iter().any(|one| one.matched > 0) {
            true => "No rank waited for another.",
            false => {
                "No collective could be matched across ranks, so it is not known which waits for which."
            }
        };
        writeln!(out, "<p>{why}</p>")?;
    } else {
        write_picture(aggregates, out)?;
    }
    table.retitle(&HEADINGS);
    html::write_table(&table, out)
}

fn write_picture(aggregates: &Aggregates<'_>, out: &mut impl Write) -> io::Result<()> {
    let steppers = &aggregates.steppers;
    let awaited_ns = |at: usize| aggregates.arrivals[at].awaited_ns;
    let awaited = (0..steppers.len()).filter(|&at| awaited_ns(at) > 0.0);
    let awaited = awaited.sorted_by(|&a, &b| awaited_ns(b).total_cmp(&awaited_ns(a)));
    let awaited = Vec::from_iter(awaited.take(MAX_AWAITED));
    let parts_of = |waiters: &[usize]| {
        let named = awaited.iter().enumerate().map(|(place, &at)| {
            (
                format!("color{place}"),
                format!("for {}", steppers[at].title()),
            )
        });
        let all = named.chain([("unknown".into(), "for other ranks".into())]);
        let mut parts = Vec::from_iter(all.map(|(class, name)| Part {
            class,
            name,
            ns: 0.0,
        }));
        for &waiter in waiters {
            for (&(_, last), ns) in aggregates.waits_for.range((waiter, 0)..(waiter + 1, 0)) {
                let place = awaited.iter().position(|&at| at == last);
                parts[place.unwrap_or(awaited.len())].ns +=
                    ns / steppers[waiter].steps() / waiters.len() as f64;
            }
        }
        parts
    };
    let ranks = Vec::from_iter((0..steppers.len()).sorted_by_key(|&at| steppers[at].rank()));
    let runs = Vec::from_iter(
        ranks
            .chunks(ranks.len().div_ceil(MAX_BARS))
            .map(|run| (run, parts_of(run))),
    );
    let sum = |parts: &[Part]| parts.iter().map(|part| part.ns).sum::<f64>();
    let steps_ns = steppers.iter().map(|one| one.total_ns() / one.steps());
    let whole_ns = steps_ns
        .chain(runs.iter().map(|run| sum(&run.1)))
        .fold(0.0, f64::max);
    let each = if steppers[0].has_steps {
        "in a mean step"
    } else {
        "in all"
    };
    writeln!(
        out,
        r#"<p>How long each rank waits for the last one to reach a collective, {each}. The full width is {}.</p><div class="rows">"#,
        duration(whole_ns)
    )?;
    for (run, parts) in &runs {
        let name = match run {
            [first, .., last] => format!(
                "{} to {}, on average",
                steppers[*first].title(),
                steppers[*last].title()
            ),
            _ => steppers[run[0]].title(),
        };
        bars::write_row(
            &text(&name),
            parts,
            whole_ns,
            &format!("waits {}", duration(sum(parts))),
            out,
        )?;
    }
    writeln!(out, "</div>")?;
    let used = parts_of(&ranks).into_iter().filter(|part| part.ns > 0.0);
    bars::write_legend(
        used.map(|part| (part.class, format!("waiting {}", part.name))),
        out,
    )
}

//! The histogram of a server's latency. A bar leads to the slowest request in it, and to where that
//! one's time went. It is all links and `details`, so it needs no script.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use profd_analysis::aggregates::Aggregates;
use profd_analysis::requests::{Latency, Profile, RequestTimes, Served};
use profd_analysis::site::Sites;
use profd_analysis::units;

use super::bars::{self, Part, duration};
use crate::report::html::text;

const BARS: usize = 40;
const SLOWEST: usize = 10;
const MAX_ROWS: usize = 6;
/// Only the innermost lines of a path are named.
const MAX_LINES: usize = 3;

/// The bars are equally wide on a logarithmic scale.
struct Scale {
    least_ns: f64,
    span: f64,
}

impl Scale {
    fn bar(&self, ns: u64) -> usize {
        (((ns as f64 / self.least_ns).ln() / self.span * BARS as f64) as usize).min(BARS - 1)
    }

    fn edge_ns(&self, bar: usize) -> f64 {
        self.least_ns * (self.span * bar as f64 / BARS as f64).exp()
    }
}

pub fn write(
    aggregates: &Aggregates<'_>,
    latency: &Latency,
    out: &mut impl Write,
) -> io::Result<()> {
    let [least_ns, most_ns] = [0.0, 1.0].map(|share| latency.quantile_ns(share).max(1) as f64);
    let scale = Scale {
        least_ns,
        span: (most_ns / least_ns).max(2.0).ln(),
    };
    let mut counts = [0_u64; BARS];
    (latency.lengths_ns.iter()).for_each(|&ns| counts[scale.bar(ns)] += 1);

    let all = (aggregates.requests.iter())
        .flat_map(|times| times.all.iter().map(move |one| (times, one)));
    let mut profiled = Vec::from_iter(all.filter(|(_, one)| one.profile.is_some()));
    profiled.sort_by_key(|(_, one)| Reverse(one.request.ns()));
    let (mut listed, mut links) = (Vec::new(), BTreeMap::new());
    for (times, served) in profiled {
        let index = listed.len();
        if *links.entry(scale.bar(served.request.ns())).or_insert(index) == index || index < SLOWEST
        {
            listed.push((times, served));
        }
    }

    writeln!(
        out,
        r#"<p class="hint">How many requests took each time. Both scales are logarithmic. Click a red bar to open its slowest request.</p><div id="latency">"#
    )?;
    let height = |count: u64| (count as f64).ln_1p();
    let top = height(counts.into_iter().max().unwrap_or(1));
    for (bar, count) in counts.into_iter().enumerate() {
        let [from, to] = [bar, bar + 1].map(|edge| duration(scale.edge_ns(edge)));
        let title = format!("{from} to {to}: {}", units::counted(count, "request"));
        let link = links
            .get(&bar)
            .map_or(String::new(), |at| format!(r##" href="#request-{at}""##));
        let label = if bar % 8 == 0 {
            format!("<small>{from}</small>")
        } else {
            String::new()
        };
        let percent = 100.0 * height(count) / top;
        writeln!(
            out,
            r#"<a{link} title="{title}"><span style="height: {percent:.1}%"></span>{label}</a>"#
        )?;
    }
    writeln!(out, "</div>")?;
    for (index, (times, served)) in listed.into_iter().enumerate() {
        write_request(index, (&aggregates.sites, times), served, out)?;
    }
    Ok(())
}

/// A browser opens the `details` when a link leads inside them.
fn write_request(
    index: usize,
    (sites, times): (&Sites, &RequestTimes<'_>),
    served: &Served<'_>,
    out: &mut impl Write,
) -> io::Result<()> {
    let (request, whole_ns) = (served.request, served.request.ns() as f64);
    let since_ns = request
        .start_ns
        .saturating_sub(times.capture.extent.map_or(0, |extent| extent.0));
    writeln!(
        out,
        r#"<details class="request"{}><summary><b>{}</b> {}, {} into the recording; {} on a CPU</summary><div class="rows" id="request-{index}">"#,
        if index == 0 { " open" } else { "" },
        duration(whole_ns),
        text(&request.name),
        units::duration(since_ns),
        units::duration(served.running_ns),
    )?;
    let usual = times.usual.get(&*request.name);
    let usual_ns = usual
        .map(|usual| by_sentence(sites, times, &usual.profile, usual.count))
        .unwrap_or_default();
    let mut rows = Vec::from_iter(
        served
            .profile
            .iter()
            .flat_map(|own| by_sentence(sites, times, own, 1)),
    );
    rows.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (name, ns) in rows.into_iter().take(MAX_ROWS) {
        let usually = duration(usual_ns.get(&name).copied().unwrap_or(0.0));
        let amount = format!("{} <small>usually {usually}</small>", duration(ns));
        let part = Part {
            class: "user".into(),
            name: String::new(),
            ns: ns.min(whole_ns),
        };
        bars::write_row(&text(&name), &[part], whole_ns, &amount, out)?;
    }
    writeln!(out, "</div></details>")
}

/// The mean time of `count` requests, by what they did.
fn by_sentence(
    sites: &Sites,
    times: &RequestTimes<'_>,
    profile: &Profile,
    count: usize,
) -> BTreeMap<String, f64> {
    let mut sums = BTreeMap::new();
    for (activity, (ns, _)) in profile {
        let path = &times.paths[activity.path];
        let lines = Vec::from_iter(
            path[path.len().saturating_sub(MAX_LINES)..]
                .iter()
                .map(|line| &*line.label),
        );
        let place = if lines.is_empty() {
            sites[activity.site].name().into()
        } else {
            lines.join(" > ")
        };
        let whose = if activity.is_others {
            "Another task holds the event loop: "
        } else {
            ""
        };
        let sentence = format!("{whose}{place} {}", activity.cause.wording().verb);
        *sums.entry(sentence).or_default() += ns / count.max(1) as f64;
    }
    sums
}

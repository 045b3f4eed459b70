//! A model's largest layers as a tree, each with a bar for its forward and backward time.

use std::io::{self, Write};

use itertools::Itertools;
use profd_analysis::totals::layers::{LayerTotals, Layers};
use profd_analysis::units;
use profd_frameworks::layers::Layer;

use super::bars::{self, Part, duration};
use crate::report::html::text;

const MAX_BARS: usize = 24;
const LEAST_SHARE: f64 = 0.01;

pub fn write(layers: &Layers, out: &mut impl Write) -> io::Result<()> {
    // A thread that feeds a GPU only launches the work, so its own time says little.
    let is_on_gpu = layers.folded.iter().any(|row| row.kernel_ns > 0);
    let times = |row: &LayerTotals| match is_on_gpu {
        true => [
            row.kernel_ns.saturating_sub(row.backward_kernel_ns),
            row.backward_kernel_ns,
        ],
        false => [row.forward_ns, row.backward_ns],
    };
    let total_ns = |row: &LayerTotals| times(row).iter().map(|&ns| ns as f64).sum::<f64>();
    let whole_ns = layers.folded.iter().map(total_ns).fold(0.0, f64::max);
    let large = layers
        .folded
        .iter()
        .filter(|row| total_ns(row) > LEAST_SHARE * whole_ns);
    let mut rows = Vec::from_iter(large.take(MAX_BARS).map(|row| (place(row), row)));
    rows.sort_by(|(a, _), (b, _)| {
        (a.model.cmp(&b.model)).then(a.path.split('.').cmp(b.path.split('.')))
    });
    let what = if is_on_gpu { "GPU time" } else { "time" };
    writeln!(
        out,
        r#"<p>The {what} of the largest layers in the whole recording, each with the layers inside it. Repeated blocks are added up.</p><div class="rows">"#
    )?;
    for (own, row) in &rows {
        let around = rows
            .iter()
            .filter(|(outer, _)| outer.holds(own) && outer != own);
        let depth = around.unique_by(|(outer, _)| outer).count();
        let name = if row.name.is_empty() {
            &row.model
        } else {
            &row.name
        };
        let mut remark = if *name == row.class {
            String::new()
        } else {
            text(&row.class)
        };
        remark.extend((row.copies > 1).then(|| format!(" ×{}", row.copies)));
        let name = format!(
            r#"<div style="margin-left: {depth}em"><code>{}</code> <small>{remark}</small></div>"#,
            text(name)
        );
        let parts = ["forward", "backward"].into_iter().zip(times(row));
        let parts = parts.map(|(pass, ns)| Part {
            class: pass.into(),
            name: pass.into(),
            ns: ns as f64,
        });
        let share = units::percent(total_ns(row) as u64, whole_ns as u64);
        let amount = format!("{} ({share})", duration(total_ns(row)));
        bars::write_row(&name, &Vec::from_iter(parts), whole_ns, &amount, out)?;
    }
    writeln!(out, "</div>")?;
    bars::write_legend([("forward", "forward"), ("backward", "backward")], out)
}

/// Where it is in the tree, in which repeated blocks have one place.
fn place(row: &LayerTotals) -> Layer {
    let (model, path, class) = (row.model.clone(), row.name.clone(), String::new());
    let layer = Layer { model, path, class };
    Layer {
        path: layer.pattern(),
        ..layer
    }
}

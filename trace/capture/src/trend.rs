//! Whether an amount rises steadily to the end of a recording, and how fast.
//!
//! The engine and the reports share it, so that whatever a report calls growth has been searched.

use itertools::Itertools;

/// The amounts are reduced to the least of each of this many stretches, as what a step frees again does
/// not move that.
const STRETCHES: usize = 24;
const LEAST_STRETCHES: usize = 5;
/// A part of the recording is judged alone only if it has this many.
const LEAST_STRETCHES_OF_A_PART: usize = 12;
/// The rise must be this many times the scatter around it.
const CLEAR: f64 = 12.0;
/// Each quarter must rise by this share of the mean quarter at the least, and by its inverse at the most.
const EVEN: f64 = 0.4;
/// So must the last stretches, where their rise would stand out of the scatter.
const TAILS: [usize; 2] = [2, 3];
/// Blocks that were counted bear out a rise that keeps up with this share of them.
const BORNE_OUT: f64 = 0.85;

/// Blocks that were seen to stay by each of the latest searches.
#[derive(Clone, Copy, Debug)]
pub struct Counted {
    /// In bytes for each unit of x, in the last of the searches.
    pub rate: f64,
    /// Where the first of them began, and the last.
    pub first: f64,
    pub last: f64,
}

impl Counted {
    /// Whether the amount holds all that must have stayed since, and was highest in its last quarter.
    /// A heap that rose faster than a leak has holes, and stands still for as long as the leak fills them.
    fn is_borne_out(&self, floors: &[(f64, f64)]) -> bool {
        let (first, end) = (floors[0], floors[floors.len() - 1]);
        let start = floors.iter().rfind(|floor| floor.0 <= self.first);
        let start = start.unwrap_or(&first);
        let top = floors.iter().rev().max_by(|a, b| a.1.total_cmp(&b.1));
        end.1 - start.1 >= BORNE_OUT * self.rate * (end.0 - start.0)
            && top.is_some_and(|top| end.0 - top.0 <= (end.0 - first.0) / 4.0)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Trend {
    /// In bytes for each unit of x.
    pub slope: f64,
    pub from: f64,
    pub to: f64,
    pub stretches: usize,
    /// The median distance from the line, in bytes.
    pub scatter: f64,
    /// Each quarter rises by about as much, and clearly.
    pub is_even: bool,
    /// From this x on, what stays is likely to be what the rise is made of in the end.
    pub telling_from: f64,
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let values = Vec::from_iter(values.sorted_by(f64::total_cmp));
    (values.get(values.len() / 2))
        .map_or(0.0, |upper| upper.midpoint(values[(values.len() - 1) / 2]))
}

impl Trend {
    pub fn rise(&self) -> f64 {
        self.slope * (self.to - self.from)
    }

    /// An even one of all the points or, if growth began later, of their last half or quarter. Failing
    /// that, an uneven one of all, as when a leak fills holes in a heap for a time.
    pub fn of(points: &[(f64, f64)]) -> Option<Self> {
        Self::of_leak(points, None)
    }

    /// As [`Self::of`]. A rise of all the points that `counted` bears out may also pause or dip at the end.
    pub fn of_leak(points: &[(f64, f64)], counted: Option<Counted>) -> Option<Self> {
        let (first, last) = points
            .iter()
            .map(|point| point.0)
            .minmax_by(f64::total_cmp)
            .into_option()?;
        let floors_of = |share: f64| floors(points, last - share * (last - first), last);
        let is_long = |floors: &Vec<_>| floors.len() >= LEAST_STRETCHES_OF_A_PART;
        let all = Some(floors_of(1.0)).filter(|all| all.len() >= LEAST_STRETCHES)?;
        let counted = counted.filter(|one| is_long(&all) && one.is_borne_out(&all));
        let whole = Self::of_floors(&all, counted.is_some());
        let uneven = whole.filter(|_| is_long(&all));
        let parts = [0.5, 0.25].into_iter().map(floors_of).filter(is_long);
        let parts = parts.filter_map(|part| Self::of_floors(&part, false));
        let even = whole.into_iter().chain(parts).find(|trend| trend.is_even);
        let starts = [
            even.map(|trend| trend.telling_from),
            uneven.map(|trend| trend.from.midpoint(trend.to)),
            counted.map(|counted| counted.last),
        ];
        Some(Self {
            telling_from: starts.into_iter().flatten().reduce(f64::min)?,
            ..even.or(uneven)?
        })
    }

    fn of_floors(floors: &[(f64, f64)], is_borne_out: bool) -> Option<Self> {
        // The median of all slopes, which a few stray readings do not move.
        let pairs = floors.iter().array_combinations();
        let slope = median(pairs.map(|[a, b]| (b.1 - a.1) / (b.0 - a.0)));
        let offsets = |part: &[(f64, f64)]| Vec::from_iter(part.iter().map(|(x, y)| y - slope * x));
        let offset = median(offsets(floors).into_iter());
        let mut trend = Self {
            is_even: false,
            telling_from: floors[0].0,
            slope,
            from: floors[0].0,
            to: floors[floors.len() - 1].0,
            stretches: floors.len(),
            scatter: median(offsets(floors).into_iter().map(|one| (one - offset).abs())),
        };
        let middles = (0..4).map(|quarter| {
            let part = &floors[quarter * floors.len() / 4..(quarter + 1) * floors.len() / 4];
            let x = median(part.iter().map(|point| point.0));
            (x, slope * x + median(offsets(part).into_iter()))
        });
        let pace = |(a, b): ((f64, f64), (f64, f64))| (b.1 - a.1) / (slope * (b.0 - a.0));
        let paces = Vec::from_iter(middles.tuple_windows().map(pace));
        trend.is_even = trend.rise() >= CLEAR * trend.scatter
            && paces.iter().all(|pace| (EVEN..=1.0 / EVEN).contains(pace));
        let goes_on = TAILS.into_iter().all(|length| {
            let tail = &floors[floors.len() - 1 - length.min(floors.len() / 4)..];
            let is_hidden = slope * (trend.to - tail[0].0) < 4.0 * trend.scatter;
            // A reading can only be too high, by what the step held just then.
            let start = (tail[0].0, tail[0].1.min(offset + slope * tail[0].0));
            // A heap gives pages back, or fills a hole, now and then. The end may lie in such a dip as came before.
            let (x, y) = tail[tail.len() - 1];
            let dip = || deepest_dip(&offsets(&floors[..=floors.len() - tail.len()]));
            is_hidden || pace((start, (x, y + dip()))) >= EVEN
        });
        let is_rising = slope > 0.0 && trend.rise() >= CLEAR / 2.0 * trend.scatter;
        (is_rising && (is_borne_out || paces[2] >= EVEN && goes_on)).then_some(trend)
    }
}

/// The most by which a value lies below both an earlier and a later one.
fn deepest_dip(values: &[f64]) -> f64 {
    let highest = |part: &[f64]| part.iter().copied().fold(f64::MIN, f64::max);
    let depth = |at: usize| highest(&values[..=at]).min(highest(&values[at..])) - values[at];
    (0..values.len()).map(depth).fold(0.0, f64::max)
}

/// The lowest point of each stretch, in order.
fn floors(points: &[(f64, f64)], from: f64, to: f64) -> Vec<(f64, f64)> {
    let stretch =
        |x: f64| (((x - from) / (to - from) * STRETCHES as f64) as usize).min(STRETCHES - 1);
    let mut floors = [None::<(f64, f64)>; STRETCHES];
    for &(x, y) in points.iter().filter(|point| point.0 >= from) {
        let floor = floors[stretch(x)].get_or_insert((x, y));
        if y < floor.1 {
            *floor = (x, y);
        }
    }
    floors.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step has a reading with up to 50 more, which it frees again, and a third have one without.
    fn slope(steps: u32, amount: impl Fn(f64) -> f64) -> Option<f64> {
        let readings = (0..steps).flat_map(|step| {
            let (x, has_floor) = (f64::from(step), steps < 50 || step % 3 == 0);
            [(x, amount(x) + f64::from(step * 37 % 50))]
                .into_iter()
                .chain(has_floor.then(|| (x, amount(x))))
        });
        Trend::of(&Vec::from_iter(readings))
            .filter(|trend| trend.is_even)
            .map(|trend| (trend.slope * 10.0).round() / 10.0)
    }

    #[test]
    fn a_steady_rise_has_its_slope() {
        assert_eq!(slope(6, |x| 900.0 + 12.0 * x), Some(12.0));
        assert_eq!(slope(300, |x| 900.0 + 0.5 * x), Some(0.5));
        // It begins late, or comes in jumps.
        assert_eq!(slope(300, |x| 2.0 * (x - 140.0).max(0.0)), Some(2.0));
        assert_eq!(slope(600, |x| 30.0 * (x / 30.0).floor()), Some(1.0));
    }

    #[test]
    fn a_rise_that_pauses_is_uneven_unless_the_pause_lasts() {
        let evenness = |amount: fn(f64) -> f64| {
            let points = (0..48).map(f64::from).map(|x| (x, amount(x)));
            Trend::of(&Vec::from_iter(points)).map(|trend| trend.is_even)
        };
        assert_eq!(
            evenness(|x| x.min(18.0) + (x - 40.0).max(0.0) * 2.0),
            Some(false)
        );
        assert_eq!(evenness(|x| x.min(36.0)), None);
    }

    fn counted(rate: f64, at: f64) -> Option<Counted> {
        Some(Counted {
            rate,
            first: at,
            last: at,
        })
    }

    /// The floors, in MiB, of two PyTorch jobs that kept 6.5 MiB of tensors in each stretch.
    #[test]
    fn a_heap_may_stand_still_while_a_counted_leak_fills_its_holes() {
        for floors in [
            "228 276 288 290 291 321 331 343 341 353 365 374 383 397 409 417 425 413 417 413 416 428 436 449",
            "243 282 294 302 310 326 333 341 353 365 369 380 388 402 408 420 432 443 452 459 465 477 468 468",
        ] {
            let amounts = floors.split(' ').map(|amount| amount.parse().unwrap());
            let points = Vec::from_iter((0..).map(f64::from).zip(amounts));
            let tells = |rate| {
                Trend::of_leak(&points, counted(rate, 5.0))
                    .is_some_and(|trend| trend.telling_from <= 5.0)
            };
            assert!(tells(6.5), "{floors}");
            // So much cannot have stayed.
            assert!(!tells(13.0), "{floors}");
        }
    }

    #[test]
    fn a_leak_may_go_on_more_slowly_than_it_began() {
        let points = |late: f64| {
            let amount = |x: f64| 3.0 * x.min(28.0) + late * (x - 28.0).max(0.0);
            Vec::from_iter((0..40).map(f64::from).map(|x| (x, amount(x))))
        };
        let is_found = |late, rate| Trend::of_leak(&points(late), counted(rate, 5.0)).is_some();
        assert!(is_found(0.8, 1.5));
        assert!(!is_found(0.8, 3.0));
        assert!(!is_found(0.0, 1.5));
    }

    #[test]
    fn a_dip_at_the_end_is_no_end_if_there_were_others() {
        let is_found = |dips: &[u32]| {
            let amount = |x: u32| f64::from(x) - 12.0 * f64::from(dips.contains(&x));
            Trend::of(&Vec::from_iter((0..24).map(|x| (x.into(), amount(x))))).is_some()
        };
        assert!(is_found(&[9, 23]));
        assert!(!is_found(&[23]));
    }

    #[test]
    fn a_rise_that_ends_is_none() {
        assert_eq!(slope(300, |_| 900.0), None);
        assert_eq!(slope(4, |x| 12.0 * x), None);
        for end in [10.0, 150.0, 220.0, 270.0] {
            assert_eq!(slope(300, |x| 2.0 * x.min(end)), None, "{end}");
        }
        assert_eq!(slope(40, |x| if x < 20.0 { 0.0 } else { 500.0 }), None);
        assert_eq!(slope(40, |x| 500.0 - 500.0 * 0.7_f64.powf(x)), None);
    }
}

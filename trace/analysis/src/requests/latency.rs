//! The distribution of some requests' lengths.

use std::collections::BTreeMap;

use profd_capture::model::Request;

pub struct Latency {
    /// Shortest first, and at least one.
    pub lengths_ns: Vec<u64>,
    /// Some of them ended unseen.
    pub is_sampled: bool,
}

impl Latency {
    pub fn of<'a>(requests: impl IntoIterator<Item = &'a Request>) -> Option<Self> {
        let (mut lengths_ns, mut sampled) = (Vec::new(), 0);
        for request in requests {
            lengths_ns.push(request.ns());
            sampled += usize::from(request.is_end_sampled);
        }
        lengths_ns.sort_unstable();
        let is_sampled = sampled > lengths_ns.len() / 100;
        (!lengths_ns.is_empty()).then_some(Self {
            lengths_ns,
            is_sampled,
        })
    }

    pub fn by_name<'a>(requests: impl IntoIterator<Item = &'a Request>) -> BTreeMap<&'a str, Self> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for request in requests {
            groups.entry(&*request.name).or_default().push(request);
        }
        let groups = groups.into_iter();
        groups
            .filter_map(|(name, own)| Some((name, Self::of(own)?)))
            .collect()
    }

    pub fn count(&self) -> usize {
        self.lengths_ns.len()
    }

    pub fn total_ns(&self) -> u64 {
        self.lengths_ns.iter().copied().fold(0, u64::saturating_add)
    }

    /// The shortest length that this share of the requests do not exceed.
    pub fn quantile_ns(&self, share: f64) -> u64 {
        // Rounding must not make the 99th of 100 the 100th.
        let rank = (share * self.count() as f64 - 1e-9).ceil() as usize;
        self.lengths_ns[rank.clamp(1, self.count()) - 1]
    }
}

//! Widens CUPTI's correlation ids, which wrap at 32 bits and may restart with each window.

#[derive(Clone, Copy, Default)]
pub(super) struct Correlations {
    highest: u64,
    is_new_window: bool,
}

impl Correlations {
    pub fn for_next_window(self) -> Self {
        Self {
            is_new_window: true,
            ..self
        }
    }

    /// What [`Self::widen`] nearly always gives.
    pub fn nearest(&self, id: u32) -> u64 {
        let step = id.wrapping_sub(self.highest as u32) as i32;
        self.highest.wrapping_add_signed(step.into())
    }

    pub fn widen(&mut self, id: u32) -> u64 {
        // CUPTI's word for "no call", except once in 2^32 calls.
        if id == 0 {
            return 0;
        }
        let step = id.wrapping_sub(self.highest as u32);
        let wide = match self.highest.checked_add_signed((step as i32).into()) {
            Some(nearest) if !self.is_new_window || nearest > self.highest => nearest,
            _ if self.highest == 0 => id.into(),
            _ => ((self.highest >> 32).wrapping_add(1) << 32) | u64::from(id),
        };
        self.is_new_window = false;
        self.highest = self.highest.max(wide);
        wide
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn correlations_stay_unique_when_ids_wrap_or_restart() {
        let mut ids = Correlations {
            highest: 0,
            is_new_window: true,
        };
        let wrapped = [u32::MAX - 1, 2, u32::MAX, 1].map(|id| ids.widen(id));
        assert_eq!(
            wrapped,
            [(1 << 32) - 2, (1 << 32) + 2, (1 << 32) - 1, (1 << 32) + 1]
        );
        ids.is_new_window = true;
        assert_eq!(ids.widen(9), (1 << 32) + 9);
        ids.is_new_window = true;
        assert_eq!(
            [2, 1].map(|id| ids.widen(id)),
            [(2 << 32) + 2, (2 << 32) + 1]
        );
    }
}

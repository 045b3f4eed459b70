//! The events that an armed session waits for, as `--trigger` names them.

use profd_api::proto::{RecordRequest, Schedule};

/// Below this, a step cannot be told from the usual ones.
const LEAST_FACTOR: f64 = 1.5;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Triggers {
    /// The factor over the median.
    pub slow: Option<f64>,
    /// With the time, if one is given.
    pub stall: Option<Option<u64>>,
    /// The share of the limit.
    pub memory: Option<f64>,
    pub exit: bool,
}

impl Triggers {
    pub const USUAL_FACTOR: f64 = 3.0;

    /// None if the request is not armed. An error is the caller's bad usage.
    pub fn of(request: &RecordRequest) -> Result<Option<Self>, String> {
        if !request.is_armed() {
            return Ok(None);
        }
        let has_cycles = |one: Schedule| one.wait.or(one.warmup).or(one.active).is_some();
        if request.schedule.is_some_and(has_cycles) || request.step_on == "profiler" {
            return Err(
                "--trigger and --metrics watch every step, so they rule out --wait, \
                 --warmup, --active and --step-on profiler; to begin later, give --skip-first"
                    .into(),
            );
        }
        let mut all = Self::default();
        for text in &request.triggers {
            (all.add(text)).map_err(|problem| format!("--trigger {text:.40}: {problem}"))?;
        }
        Ok(Some(all))
    }

    fn add(&mut self, text: &str) -> Result<(), String> {
        let (name, value) = match text.split_once(':') {
            Some((name, value)) => (name, Some(value.trim())),
            None => (text, None),
        };
        let number = |unit: &[char], usual: f64| match value {
            Some(text) => text.trim_end_matches(unit).parse().ok(),
            None => Some(usual),
        };
        match (name.trim().to_lowercase().as_str(), value) {
            ("slow", _) => {
                let factor = number(&['x', 'X'], Self::USUAL_FACTOR);
                let factor = factor.filter(|factor| (LEAST_FACTOR..1e9).contains(factor));
                self.slow = Some(factor.ok_or("give a factor of at least 1.5, as in slow:3")?);
            }
            ("stall", _) => self.stall = Some(value.map(profd_api::positive_time).transpose()?),
            ("memory", _) => {
                let percent = number(&['%'], 90.0).filter(|one| (1.0..=100.0).contains(one));
                let percent = percent.ok_or("give a percentage from 1 to 100, as in memory:90")?;
                self.memory = Some(percent / 100.0);
            }
            ("exit", None) => self.exit = true,
            _ => return Err("give slow[:FACTOR], stall[:TIME], memory[:PERCENT] or exit".into()),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Option<Triggers>, String> {
        Triggers::of(&RecordRequest {
            triggers: text.split(',').map(String::from).collect(),
            ..RecordRequest::default()
        })
    }

    #[test]
    fn each_takes_its_value_as_people_type_it() {
        let all = |slow, stall, memory| Triggers {
            slow: Some(slow),
            stall: Some(stall),
            memory: Some(memory),
            exit: true,
        };
        assert_eq!(
            parse("slow,stall,memory,exit"),
            Ok(Some(all(3.0, None, 0.9)))
        );
        assert_eq!(
            parse("Slow: 2.5x, stall:1m, memory:50%, EXIT"),
            Ok(Some(all(2.5, Some(60_000_000_000), 0.5)))
        );
        for text in [
            "",
            "slow:1",
            "slow:nan",
            "stall:0",
            "memory:0.9",
            "exit:1",
            "fast",
        ] {
            assert!(parse(text).unwrap_err().starts_with("--trigger"), "{text}");
        }
    }
}

//! Follows a wait to the thread that ended it, and says what that one was doing.

use super::budget::{Budget, Group, percent};
use super::cause::Cause;
use super::finding::Finding;
use super::hot_code::{plain, portray, sentence};
use super::site::{NOWHERE, Site};
use super::study::Entry;

/// The shares of the job's own time from which a wait is a finding.
const STALL: f64 = 0.08;
const LOADER: f64 = 0.2;
const STALLS: [Cause; 8] = [
    Cause::Sleep,
    Cause::Lock,
    Cause::Queue,
    Cause::Pipe,
    Cause::ChildProcess,
    Cause::FileIo,
    Cause::Gil,
    Cause::Blocked,
];

pub fn find(budget: &Budget<'_>) -> Vec<Finding> {
    let mut findings = Vec::from_iter(loader(budget));
    for cause in STALLS {
        let all = budget.own(|entry, _| entry.cause == cause);
        // The GIL is wanted everywhere, so only its holder is of interest.
        let groups = match cause {
            Cause::Gil => Vec::from_iter(budget.exceeds(&all, STALL).then_some(all)),
            _ => budget.by_function(all, STALL),
        };
        findings.extend(groups.iter().map(|group| stall(budget, cause, group)));
    }
    findings
}

pub fn stall(budget: &Budget<'_>, cause: Cause, group: &Group<'_>) -> Finding {
    let mut finding = plain(budget, cause, group);
    let followed = group.only(|entry| entry.is_wait);
    if followed.ns < group.ns / 3.0 {
        return finding;
    }
    let culprits = Culprits::of(budget, &followed);
    let waiter = match cause {
        Cause::Gil if budget.device.is_some() => "the loop",
        Cause::Gil => "The loop",
        _ => budget.main_site(group, |entry| entry.site).name(),
    };
    let (lead_in, verb) = (budget.lead_in(), cause.wording().verb);
    finding.headline = match &culprits.site {
        Some(site) => format!(
            "{lead_in}{waiter} {verb}, while in {} {}.",
            culprits.thread,
            sentence(site, culprits.cause)
        ),
        None => format!(
            "{lead_in}{waiter} {verb}, until {} wakes it.",
            culprits.thread
        ),
    };
    if cause == Cause::Gil {
        finding.evidence.clear();
        culprits.take_the_blame(&mut finding);
    }
    finding.evidence.extend(culprits.evidence);
    finding
}

fn loader(budget: &Budget<'_>) -> Option<Finding> {
    let all = budget.own(|entry, _| entry.cause == Cause::Loader);
    let share = if budget.device.is_some() {
        STALL
    } else {
        LOADER
    };
    budget.exceeds(&all, share).then_some(())?;
    let followed = all.only(|entry| entry.is_wait);
    let has_workers = followed.ns > all.ns / 2.0;
    let culprits = Culprits::of(budget, if has_workers { &followed } else { &all });
    let site = budget.main_site(if has_workers { &followed } else { &all }, |entry| {
        entry.site
    });
    let waiter = if budget.device.is_some() {
        "GPU"
    } else {
        "loop"
    };
    // An imported trace does not hold the workers.
    let has_unseen_workers = budget.lead.has_loader_workers && budget.lead.capture.is_imported;
    let what = culprits
        .site
        .as_ref()
        .map(|site| sentence(site, culprits.cause));
    let headline = match (has_workers, what) {
        _ if has_unseen_workers => {
            format!("the {waiter} waits for the loader's workers, which this trace does not show")
        }
        (true, Some(what)) => format!("the {waiter} waits for the loader's workers, where {what}"),
        (true, None) => format!("the {waiter} waits for {}", culprits.thread),
        (false, Some(what)) if budget.lead.has_loader_workers => {
            format!("in the loader, {what}")
        }
        (false, Some(what)) => format!("the loop loads its data itself, and there {what}"),
        (false, None) => "the loop loads its data itself".into(),
    };
    let mut finding = budget.finding(
        Cause::Loader,
        &all,
        site,
        format!("The job is input-bound: {headline}."),
    );
    finding.kind = "input_bound";
    finding.evidence = Vec::from_iter(has_workers.then(|| format!("It waits at {}.", site.name())));
    if !has_workers && !budget.lead.has_loader_workers {
        finding.advice = "give the DataLoader workers (num_workers), make that code faster, or do its work ahead of time";
    }
    culprits.take_the_blame(&mut finding);
    finding.evidence.extend(culprits.evidence);
    let restarts = all.only(|entry| budget.sites[entry.site].cause == Cause::ChildProcess);
    if restarts.ns > all.ns / 5.0 {
        let cost = budget.cost(restarts.ns);
        finding
            .evidence
            .push(format!("Starting and ending workers takes {cost}."));
        finding.advice = "keep the workers between epochs (persistent_workers=True), and make the DataLoader once";
    }
    Some(finding)
}

/// What the threads at the ends of some waits were doing.
pub struct Culprits {
    thread: String,
    /// Of the costliest function. None if that thread was not recorded.
    pub site: Option<Site>,
    pub cause: Cause,
    evidence: Vec<String>,
}

impl Culprits {
    pub fn of(budget: &Budget<'_>, waits: &Group<'_>) -> Self {
        let site_of = |entry: &Entry| entry.culprit.map_or(NOWHERE, |culprit| culprit.site);
        let seen = waits.only(|entry| site_of(entry) != NOWHERE);
        let mut functions = seen.split(|entry| budget.sites[site_of(entry)].function());
        functions.retain(|(_, function)| function.ns > waits.ns / 10.0);
        let describe = |function: &Group<'_>| {
            portray(budget, function, |entry| {
                let culprit = entry.culprit.map(|one| (one.site, one.cause));
                culprit.unwrap_or_default()
            })
        };
        let mut evidence = Vec::new();
        let first = functions.first().map(|(_, function)| {
            let (site, cause) = describe(function);
            let caller = site
                .caller
                .as_ref()
                .map(|line| format!(", called from {},", line.label));
            let samples: u64 = function
                .entries
                .iter()
                .filter_map(|entry| entry.samples)
                .sum();
            let sampled = function.only(|entry| entry.is_wait && entry.samples.is_some());
            let basis = Some(samples).filter(|_| sampled.ns > function.ns / 2.0);
            evidence.push(format!(
                "That function{} has {} of this time{}.",
                caller.unwrap_or_default(),
                percent(function.ns, waits.ns),
                basis
                    .map(|samples| format!(", by {samples} samples"))
                    .unwrap_or_default(),
            ));
            (site, cause)
        });
        evidence.extend(functions.get(1).map(|(_, function)| {
            let (site, cause) = describe(function);
            format!(
                "For {}, {}.",
                percent(function.ns, waits.ns),
                sentence(&site, cause)
            )
        }));
        let main = functions.first().map_or(waits, |(_, function)| function);
        let threads = main.split(|entry| entry.culprit.map(|culprit| culprit.thread));
        Self {
            thread: thread_name(budget, threads.first().and_then(|(thread, _)| *thread)),
            cause: first.as_ref().map_or(Cause::Unknown, |(_, cause)| *cause),
            site: first.map(|(site, _)| site),
            evidence,
        }
    }

    pub fn take_the_blame(&self, finding: &mut Finding) {
        if let Some(site) = self.site.as_ref().filter(|site| site.line.is_some()) {
            finding.name = site.name().to_owned();
            finding.function = site.function().to_owned();
            finding.line = site.line.clone();
        }
    }
}

fn thread_name(budget: &Budget<'_>, thread: Option<u32>) -> String {
    let capture = budget.lead.capture;
    let own = budget
        .lead
        .thread
        .and_then(|thread| capture.process_of(thread));
    match thread.and_then(|id| capture.threads.get(&id).zip(capture.process_of(id))) {
        Some((thread, process)) if Some(process) == own => format!("thread {}", thread.tid),
        Some((_, process)) => {
            let unseen = if process.only_woke {
                ", not recorded"
            } else {
                ""
            };
            format!("process {} ({}{unseen})", process.pid, process.name)
        }
        None => "another thread".into(),
    }
}

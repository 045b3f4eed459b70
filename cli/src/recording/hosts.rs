//! `record --host`: one session on each host, begun together and put on one clock.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use profd::api::proto::RecordRequest;
use tokio::task::{JoinHandle, LocalSet, spawn_local};

use super::conclusion::publish;
use super::{Directory, Options, Session, Subject, Verdict, interruptions, print_summary};
use crate::engine::{Choice, Clock, Daemon, Engine, Host};
use crate::report::usage_error;
use crate::say;

/// Time enough for each daemon to load its programs and place its probes.
const DEFAULT_DELAY: Duration = Duration::from_secs(2);

type Ready = (Host, Engine, RecordRequest);

pub async fn record(
    choice: &Choice,
    options: &Options,
    subject: &Subject,
    request: RecordRequest,
) -> anyhow::Result<Verdict> {
    let hosts = &choice.hosts;
    if let Some(index) = (1..hosts.len()).find(|&index| hosts[..index].contains(&hosts[index])) {
        return Err(usage_error(&format!("--host names {} twice", hosts[index])).into());
    }
    // A fault in these is not any host's.
    choice.keys.config()?;
    super::survive_file_limit();
    let directory = (!request.detach).then(|| Directory::prepare(options, subject));
    let directory = directory.transpose()?;
    let work = async {
        let ready = prepare(choice, &request).await;
        match &directory {
            Some(directory) => attached(ready, hosts, directory, options).await,
            None => detached(ready, hosts.len()).await,
        }
    };
    LocalSet::new().run_until(work).await
}

/// Waits for each host's task, and names those that fail.
async fn gather<T>(tasks: Vec<(Host, JoinHandle<anyhow::Result<T>>)>) -> Vec<(Host, T)> {
    let mut results = Vec::new();
    for (host, task) in tasks {
        match task.await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(result) => results.push((host, result)),
            Err(error) => say(format_args!("{host}: {error:#}")),
        }
    }
    results
}

async fn prepare(choice: &Choice, request: &RecordRequest) -> Vec<Ready> {
    let tasks = choice.hosts.iter().map(|host| {
        let (own, keys) = (host.clone(), choice.keys.clone());
        let connect = async move {
            let mut daemon = Daemon::on(&own, &keys).await?;
            Ok((Clock::measure(&mut daemon).await?, daemon))
        };
        (host.clone(), spawn_local(connect))
    });
    let connected = gather(tasks.collect()).await;
    let delay = match request.delay_ns {
        0 => (connected.len() > 1 && request.last_ns == 0).then_some(DEFAULT_DELAY),
        ns => Some(Duration::from_nanos(ns)),
    };
    let start = delay.map(|delay| Instant::now() + delay);
    let ready = connected.into_iter().map(|(host, (clock, daemon))| {
        say(format_args!(
            "{host}: its clock is {:.3} ms {} this host's, give or take {:.3} ms",
            clock.offset_ns.unsigned_abs() as f64 / 1e6,
            if clock.offset_ns > 0 {
                "behind"
            } else {
                "ahead of"
            },
            clock.error_ns as f64 / 1e6
        ));
        let request = RecordRequest {
            delay_ns: 0,
            start_ns: start.map_or(0, |start| clock.at(start)),
            clock_offset_ns: clock.offset_ns,
            clock_error_ns: clock.error_ns,
            ..request.clone()
        };
        (host, Engine::Daemon(daemon), request)
    });
    ready.collect()
}

async fn detached(ready: Vec<Ready>, count: usize) -> anyhow::Result<Verdict> {
    let tasks = ready.into_iter().map(|(host, mut engine, request)| {
        (
            host,
            spawn_local(async move { super::detach(&mut engine, request).await }),
        )
    });
    let sessions = gather(tasks.collect()).await;
    for (host, id) in &sessions {
        match count {
            1 => writeln!(std::io::stdout(), "{id}")?,
            _ => writeln!(std::io::stdout(), "{host} {id}")?,
        }
    }
    Ok(if sessions.len() == count {
        Verdict::Whole
    } else {
        Verdict::Failed
    })
}

/// All are checked before any recording begins.
fn folders<'a>(
    hosts: &'a [Host],
    top: &Directory,
    replace: bool,
) -> anyhow::Result<Vec<(&'a Host, Directory)>> {
    let folder = |host: &'a Host| {
        let path = match hosts {
            [_] => top.path.clone(),
            _ => top.path.join(host.to_string().replace(':', "_")),
        };
        Ok((host, Directory::at(path, replace)?))
    };
    hosts.iter().map(folder).collect()
}

/// Removes an earlier recording, as the old capture of a host that fails would pass for new.
fn clear(folders: &[(&Host, Directory)], top: &Directory) -> std::io::Result<()> {
    let all = folders.iter().map(|(_, folder)| folder).chain([top]);
    let old = Vec::from_iter(all.filter(|folder| folder.capture().exists()));
    old.iter().try_for_each(|folder| folder.remove_results())?;
    old.first().map_or(Ok(()), |_| top.remove_results())
}

async fn attached(
    ready: Vec<Ready>,
    hosts: &[Host],
    top: &Directory,
    options: &Options,
) -> anyhow::Result<Verdict> {
    let count = hosts.len();
    let mut folders = folders(hosts, top, options.force)?;
    if count > 1 && !ready.is_empty() {
        clear(&folders, top)?;
    }
    folders.retain(|(host, _)| ready.iter().any(|(other, ..)| other == *host));
    let tasks = ready
        .into_iter()
        .zip(folders)
        .map(|((host, engine, request), (_, folder))| {
            let (prefix, replace) = (format!("{host}: "), options.force);
            let follow = async move {
                let interruptions = interruptions()?;
                let mut session = Session::on(engine, request, Ok(folder), replace).await?;
                session.prefix = prefix;
                let ending = session.follow(interruptions, || {}, count == 1).await;
                let capture = session.directory.capture();
                let (verdict, problem) = ending.judge(&capture);
                problem
                    .into_iter()
                    .for_each(|problem| say(format_args!("{}{problem}", session.prefix)));
                Ok((capture, verdict))
            };
            (host, spawn_local(follow))
        });
    let results = gather(tasks.collect()).await;
    let (captures, verdicts): (Vec<PathBuf>, Vec<_>) =
        results.into_iter().map(|(_, result)| result).unzip();
    if captures.is_empty() {
        return Ok(Verdict::Failed);
    }
    let worst_first = [Verdict::Failed, Verdict::NoBoundary, Verdict::Whole];
    let verdict = match worst_first
        .into_iter()
        .find(|verdict| verdicts.contains(verdict))
    {
        _ if verdicts.len() < count => Verdict::Failed,
        verdict => verdict.unwrap_or(Verdict::Empty),
    };
    let failed = count
        - verdicts
            .iter()
            .filter(|&&one| one != Verdict::Failed)
            .count();
    let verdict = publish(&captures, &top.path, verdict, options, print_summary);
    if failed > 0 && count > 1 {
        say(format_args!(
            "{failed} of {count} hosts failed, as said above"
        ));
    }
    Ok(verdict)
}

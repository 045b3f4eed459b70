//! `record --host`: one session on each host, begun together and put on one clock.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use profd_api::proto::RecordRequest;
use tokio::task::{JoinHandle, LocalSet, spawn_local};

use super::conclusion::{publish, say_not_replaced};
use super::{Options, Session, Verdict, interruptions, print_summary};
use crate::client::{Clock, Daemon, Engine, EngineOptions, Host};
use crate::results::{Directory, TargetName, unwritable};
use crate::terminal::say;

/// Time enough for each daemon to load its programs and place its probes.
const DEFAULT_DELAY: Duration = Duration::from_secs(2);

type Ready = (Host, Engine, RecordRequest);

pub async fn record(
    choice: &EngineOptions,
    options: &Options,
    subject: &TargetName,
    request: RecordRequest,
) -> anyhow::Result<Verdict> {
    let hosts = &choice.hosts;
    choice.check_hosts()?;
    super::survive_file_limit();
    let directory = (!request.detach).then(|| options.directory(subject));
    let directory = directory.transpose()?;
    let work = async {
        let ready = prepare(choice, &request).await;
        match directory {
            Some(top) if request.is_armed() => armed(ready, hosts, top, options).await,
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

async fn prepare(choice: &EngineOptions, request: &RecordRequest) -> Vec<Ready> {
    let tasks = choice.hosts.iter().map(|host| {
        let (own, tls_files) = (host.clone(), choice.tls_files.clone());
        let connect = async move {
            let mut daemon = Daemon::on(&own, &tls_files).await?;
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

fn folder(top: &Directory, host: &Host) -> PathBuf {
    top.path.join(host.to_string().replace(':', "_"))
}

/// Records each host that is ready into its directory, and returns those that began.
async fn follow(
    ready: Vec<Ready>,
    mut directories: Vec<(&Host, Directory)>,
    options: &Options,
) -> Vec<(Host, (Directory, Verdict))> {
    let may_redraw = directories.len() == 1;
    directories.retain(|(host, _)| ready.iter().any(|(other, ..)| other == *host));
    let tasks =
        ready
            .into_iter()
            .zip(directories)
            .map(|((host, engine, request), (_, directory))| {
                let (prefix, options) = (format!("{host}: "), options.clone());
                let follow = async move {
                    let interruptions = interruptions()?;
                    let mut session = Session::on(engine, request, Ok(directory), &options).await?;
                    session.prefix = prefix;
                    let ending = session.follow(interruptions, || {}, may_redraw).await;
                    let (verdict, problem) = ending.judge(&mut session.directory, true);
                    problem
                        .into_iter()
                        .for_each(|problem| say(format_args!("{}{problem}", session.prefix)));
                    Ok((session.directory, verdict))
                };
                (host, spawn_local(follow))
            });
    gather(tasks.collect()).await
}

/// Each host's triggers fire by themselves, so their results are not joined.
async fn armed(
    ready: Vec<Ready>,
    hosts: &[Host],
    top: Directory,
    options: &Options,
) -> anyhow::Result<Verdict> {
    let mut top = Some(top);
    let tasks = ready.into_iter().map(|(host, engine, request)| {
        let directory = match top.take_if(|_| hosts.len() == 1) {
            Some(top) => Ok(top),
            None => Directory::at(
                folder(top.as_ref().expect("it is shared"), &host),
                options.force,
            ),
        };
        let (prefix, options) = (format!("{host}: "), options.clone());
        let follow = async move {
            let interruptions = interruptions()?;
            let mut session = Session::on(engine, request, directory, &options).await?;
            session.prefix = prefix;
            let ending = session.follow(interruptions, || {}, false).await;
            Ok(session.conclude(ending, false))
        };
        (host, spawn_local(follow))
    });
    let results = gather(tasks.collect()).await;
    let verdicts = Vec::from_iter(results.into_iter().map(|(_, verdict)| verdict));
    Ok(combine(&verdicts, hosts.len()).0)
}

async fn attached(
    ready: Vec<Ready>,
    hosts: &[Host],
    mut top: Directory,
    options: &Options,
) -> anyhow::Result<Verdict> {
    if let [host] = hosts {
        let Some((_, (mut top, verdict))) = follow(ready, vec![(host, top)], options).await.pop()
        else {
            return Ok(Verdict::Failed);
        };
        if !top.is_current() {
            say_not_replaced(&top);
            return Ok(if verdict == Verdict::Whole {
                Verdict::Failed
            } else {
                verdict
            });
        }
        return Ok(publish(
            &[top.capture()],
            &mut top,
            verdict,
            options,
            print_summary,
        ));
    }
    // All are checked before any recording begins.
    let open = |top: &Directory, host| Directory::at(folder(top, host), options.force);
    let directories = hosts.iter().map(|host| Ok((host, open(&top, host)?)));
    let directories = directories.collect::<anyhow::Result<Vec<_>>>()?;
    let mut earlier = Vec::from_iter(directories.iter().map(|(_, one)| one.usual_capture()));
    earlier.retain(|capture| capture.exists());
    top.find_exports_of(&earlier);
    let has_earlier = !earlier.is_empty() || top.usual_capture().exists();

    let mut results = follow(ready, directories, options).await;
    let verdicts = Vec::from_iter(results.iter().map(|(_, (_, verdict))| *verdict));
    let (verdict, failed) = combine(&verdicts, hosts.len());
    results.retain(|(_, (directory, _))| directory.is_current());
    let has_data = results.iter().any(|(_, (one, _))| one.has_data());
    let verdict = if has_earlier && !has_data {
        say_not_replaced(&top);
        verdict
    } else if results.is_empty() {
        Verdict::Failed
    } else {
        // The earlier capture of a host that has failed would pass for a new one.
        let has_failed = |host: &&Host| results.iter().all(|(other, _)| other != *host);
        let cleared = (hosts.iter().filter(has_failed))
            .try_for_each(|host| anyhow::Ok(open(&top, host)?.replace()?))
            .and_then(|()| top.replace().map_err(|error| unwritable(&top.path, &error)));
        let verdict = cleared
            .inspect_err(say_why)
            .map_or(Verdict::Failed, |()| verdict);
        let captures = Vec::from_iter(results.iter().map(|(_, (one, _))| one.capture()));
        publish(&captures, &mut top, verdict, options, print_summary)
    };
    if failed > 0 {
        say(format_args!(
            "{failed} of {} hosts failed, as said above",
            hosts.len()
        ));
    }
    Ok(verdict)
}

fn say_why(error: &anyhow::Error) {
    say(format_args!(
        "some earlier results are still there: {error:#}"
    ));
}

/// The verdict on `count` hosts, of which those that began gave these, and how many failed.
fn combine(verdicts: &[Verdict], count: usize) -> (Verdict, usize) {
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
    (verdict, failed)
}

//! The sessions behind a live view, each with its recent past.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use profd::Candidate;
use profd_analysis::history::History;
use profd_analysis::live::{self, Job};
use profd_api::proto::finished::Outcome;
use profd_api::proto::{RecordRequest, record_response::Kind};
use profd_capture::Decoder;
use profd_capture::model::Event;
use profd_capture::names::base_name;
use profd_capture::proto::Process;
use profd_capture::proto::record::Kind as Record;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio_stream::StreamExt;

use crate::client::{Engine, EngineOptions};
use crate::results::{Directory, TargetName, unwritable};

/// Each job has a session, of which a user may have only so many.
const MOST_SESSIONS: usize = 16;
/// The engine passes on a step after this long, and a wait that goes on after that long.
const STEP_DELAY: Duration = Duration::from_millis(300);
const WAIT_DELAY: Duration = Duration::from_millis(1700);
const MOST_PROBLEMS: usize = 4;
const ENOUGH_STEPS: usize = 3;
const LONGEST_TREND: usize = 30;

struct Feed {
    engine: usize,
    /// The processes that it began with, if they were given by pid.
    pids: Vec<u32>,
    session: Option<u64>,
    decoder: Decoder,
    history: History,
    /// When its first record came, as its clock may be another host's.
    began: Option<Instant>,
    has_requests: bool,
    /// The end of its capture.
    end_ns: Option<u64>,
    has_ended: bool,
    /// By the pid of a job's first worker, its step's length in each frame.
    trends: BTreeMap<u32, VecDeque<u64>>,
}

pub struct Shown {
    pub job: Job,
    pub host: String,
    pub trend: Vec<u64>,
    feed: usize,
}

impl Shown {
    /// The same for a job in each frame.
    pub fn key(&self) -> (usize, u32) {
        (self.feed, self.job.workers[0].process.pid)
    }
}

#[derive(Default)]
pub struct Frame {
    pub jobs: Vec<Shown>,
    /// How many sessions have no process that steps or serves.
    pub quiet: usize,
    pub problems: Vec<String>,
}

pub struct Feeds {
    engines: Vec<Engine>,
    request: RecordRequest,
    has_target: bool,
    all: BTreeMap<usize, Feed>,
    count: usize,
    /// The processes that have been tried, and are still there.
    tried: BTreeSet<u32>,
    problems: Vec<String>,
    /// None ends a feed.
    sender: mpsc::Sender<(usize, Option<Kind>)>,
    responses: mpsc::Receiver<(usize, Option<Kind>)>,
}

impl Feeds {
    pub async fn start(
        choice: &EngineOptions,
        request: RecordRequest,
        has_target: bool,
    ) -> anyhow::Result<Self> {
        let (sender, responses) = mpsc::channel(64);
        let mut feeds = Self {
            engines: Vec::new(),
            request,
            has_target,
            all: BTreeMap::new(),
            count: 0,
            tried: BTreeSet::new(),
            problems: Vec::new(),
            sender,
            responses,
        };
        let mut errors = Vec::new();
        for at in 0..choice.hosts.len().max(1) {
            let mut one = choice.clone();
            one.hosts = Vec::from_iter(choice.hosts.get(at).cloned());
            let started = async {
                feeds
                    .engines
                    .push(Engine::reach(&one, &feeds.request).await?);
                let (engine, pids) = (feeds.engines.len() - 1, feeds.request.pids.clone());
                if !has_target {
                    return feeds.find_jobs().await;
                }
                if pids.len() < 2 || !choice.hosts.is_empty() {
                    return feeds.add(engine, &pids).await;
                }
                for job in by_job(&profd::survey(false)?, &pids) {
                    feeds.add(engine, &job).await?;
                }
                Ok(())
            };
            errors.extend(started.await.err());
        }
        if feeds.all.is_empty() && !errors.is_empty() {
            return Err(errors.swap_remove(0));
        }
        (feeds.problems).extend(errors.iter().map(|error| format!("{error:#}")));
        Ok(feeds)
    }

    async fn add(&mut self, engine: usize, pids: &[u32]) -> anyhow::Result<()> {
        let request = RecordRequest {
            pids: pids.to_vec(),
            ..self.request.clone()
        };
        let mut responses = self.engines[engine].record(request).await?;
        let (id, sender) = (self.count, self.sender.clone());
        spawn_local(async move {
            while let Some(Ok(response)) = responses.next().await {
                if response.kind.is_some() && sender.send((id, response.kind)).await.is_err() {
                    return;
                }
            }
            let _ = sender.send((id, None)).await;
        });
        let feed = Feed {
            engine,
            pids: pids.to_vec(),
            session: None,
            decoder: Decoder::default(),
            history: History::default(),
            began: None,
            has_requests: false,
            end_ns: None,
            has_ended: false,
            trends: BTreeMap::new(),
        };
        self.all.insert(id, feed);
        self.count += 1;
        Ok(())
    }

    /// With no target, begins a session for each job that has started since the last call.
    pub async fn find_jobs(&mut self) -> anyhow::Result<()> {
        if self.has_target {
            return Ok(());
        }
        let all = tokio::task::spawn_blocking(|| profd::survey(false)).await??;
        let mut roots = roots(&all);
        self.all.retain(|_, feed| !feed.has_ended);
        self.tried.retain(|pid| roots.contains(pid));
        let is_watched = |pid: &u32| self.all.values().any(|feed| feed.pids.contains(pid));
        roots.retain(|pid| !self.tried.contains(pid) && !is_watched(pid));
        for job in by_job(&all, &roots) {
            if self.all.len() == MOST_SESSIONS {
                self.complain(format!(
                    "only {MOST_SESSIONS} jobs are watched; name others with --pid"
                ));
            } else {
                self.tried.extend(&job);
                match self.add(0, &job).await {
                    // It has ended meanwhile.
                    Err(_) if profd::ancestors(job[0]).is_empty() => {}
                    Err(error) => self.complain(format!("{error:#}")),
                    Ok(()) => {}
                }
            }
        }
        match self.problems.first() {
            Some(problem) if self.count == 0 => Err(anyhow::anyhow!("{problem}")),
            _ => Ok(()),
        }
    }

    fn complain(&mut self, problem: String) {
        if !self.problems.contains(&problem) {
            self.problems
                .drain(..self.problems.len().saturating_sub(MOST_PROBLEMS - 1));
            self.problems.push(problem);
        }
    }

    /// Takes in one response. It may be cancelled.
    pub async fn receive(&mut self) {
        let Some((id, response)) = self.responses.recv().await else {
            return;
        };
        let Some(feed) = self.all.get_mut(&id) else {
            return;
        };
        let problem = match response {
            Some(Kind::Accepted(session)) => return feed.session = Some(session),
            Some(Kind::Chunk(bytes)) => feed.take(bytes).err().map(|error| error.to_string()),
            Some(Kind::Finished(end)) => {
                feed.has_ended = true;
                (end.outcome() == Outcome::Failed).then_some(end.message)
            }
            None if !std::mem::replace(&mut feed.has_ended, true) => Some(format!(
                "{} stopped answering",
                self.engines[feed.engine].name()
            )),
            _ => None,
        };
        problem.into_iter().for_each(|one| self.complain(one));
    }

    pub fn have_ended(&self) -> bool {
        self.all.values().all(|feed| feed.has_ended)
    }

    /// Whether some job has shown enough for a frame.
    pub fn have_enough(&self) -> bool {
        self.all.values().any(|feed| {
            let mut paces = feed.history.paces.values().peekable();
            let has_steps =
                paces.peek().is_some() && paces.all(|one| one.steps.len() >= ENOUGH_STEPS);
            has_steps || feed.has_requests
        })
    }

    pub async fn stop(&mut self) {
        for feed in self.all.values().filter(|feed| !feed.has_ended) {
            self.engines[feed.engine]
                .stop(feed.session.unwrap_or(0))
                .await;
        }
    }

    pub fn frame(&mut self) -> anyhow::Result<Frame> {
        let mut frame = Frame {
            problems: self.problems.clone(),
            ..Frame::default()
        };
        for (&id, feed) in &mut self.all {
            let elapsed = feed.began.map_or(Duration::ZERO, |began| began.elapsed());
            let [whole_ns, now_ns] = [WAIT_DELAY, STEP_DELAY].map(|delay| {
                let ns = elapsed.saturating_sub(delay).as_nanos() as u64;
                feed.end_ns.unwrap_or(feed.history.header.start_ns + ns)
            });
            let jobs = live::jobs(&mut feed.history, whole_ns, now_ns)?;
            frame.quiet += usize::from(jobs.is_empty());
            let mut earlier = std::mem::take(&mut feed.trends);
            for job in jobs {
                let pid = job.workers[0].process.pid;
                let mut trend = earlier.remove(&pid).unwrap_or_default();
                trend.push_back(job.step_ns());
                trend.drain(..trend.len().saturating_sub(LONGEST_TREND));
                frame.jobs.push(Shown {
                    job,
                    host: feed.history.header.host.clone(),
                    trend: trend.iter().copied().collect(),
                    feed: id,
                });
                feed.trends.insert(pid, trend);
            }
        }
        Ok(frame)
    }

    /// Writes a capture of the time that the job's figures are of, in a new folder.
    pub fn save(&mut self, shown: &Shown) -> anyhow::Result<PathBuf> {
        let feed =
            (self.all.get_mut(&shown.feed)).ok_or_else(|| anyhow::anyhow!("that job has ended"))?;
        let process = &shown.job.workers[0].process;
        let subject = TargetName {
            name: job_name(process),
            pid: process.pid,
        };
        let mut directory = Directory::prepare(None, &subject, false)?;
        let bytes = feed.history.capture(&shown.job.excerpt());
        (directory.create_capture()?.write_all(&bytes))
            .map_err(|error| unwritable(&directory.path, &error))?;
        Ok(directory.path.clone())
    }
}

impl Feed {
    fn take(&mut self, chunks: Vec<u8>) -> Result<(), profd_capture::Error> {
        for event in self.decoder.decode(chunks)? {
            let event = event?;
            match &event {
                Event::Record(Record::Header(_)) => self.began = Some(Instant::now()),
                Event::Record(Record::End(end)) => self.end_ns = Some(end.time_ns),
                Event::Request(_) => self.has_requests = true,
                _ => {}
            }
            self.history.push(event);
        }
        Ok(())
    }
}

/// The pids of those that descend from no other. Those with a framework or CUDA under them come first.
fn roots(all: &[Candidate]) -> Vec<u32> {
    // What has started this command is no job, and would stand for all that are beside it.
    let own = profd::ancestors(std::process::id());
    let mut all = Vec::from_iter(all.iter().filter(|one| !own.contains(&one.pid)));
    let pids = BTreeSet::from_iter(all.iter().map(|one| one.pid));
    all.sort_by_key(|one| one.framework.is_none() && !one.has_cuda);
    let root = |one: &Candidate| {
        profd::ancestors(one.pid)
            .into_iter()
            .rfind(|pid| pids.contains(pid))
    };
    let mut seen = BTreeSet::new();
    Vec::from_iter(
        all.into_iter()
            .filter_map(root)
            .filter(|pid| seen.insert(*pid)),
    )
}

/// Each job gets a session, as one that sees training looks for no server. Ranks with one parent are a job.
fn by_job(all: &[Candidate], pids: &[u32]) -> Vec<Vec<u32>> {
    let mut jobs = Vec::<(_, Vec<u32>)>::new();
    for &pid in pids {
        let has_rank = all.iter().any(|one| one.pid == pid && one.rank.is_some());
        let parent = profd::ancestors(pid).get(1).copied().filter(|_| has_rank);
        match jobs
            .iter_mut()
            .find(|(own, _)| parent.is_some() && *own == parent)
        {
            Some((_, job)) => job.push(pid),
            None => jobs.push((parent, vec![pid])),
        }
    }
    jobs.into_iter().map(|(_, job)| job).collect()
}

/// A Python job is known by its script.
pub fn job_name(process: &Process) -> String {
    let script = process.command.iter().find(|word| word.ends_with(".py"));
    script
        .map_or(&*process.name, |script| base_name(script))
        .into()
}

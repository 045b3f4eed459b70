//! The life of `profd`: start, reload and stop.

mod http;
mod listeners;
mod options;
mod private;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
pub use options::Options;
pub use private::serve_one_client;
use profd_ebpf::{Error, KernelPrograms};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use self::listeners::Serving;
use crate::metrics;
use crate::service::Service;
use crate::{always_on, autostart};

/// How long clients get to take the rest of their captures when the daemon stops.
const FAREWELL: Duration = Duration::from_secs(20);
/// Once all sessions are over, a connection is idle or has only a few bytes left to take.
const LAST_BYTES: Duration = Duration::from_secs(3);

/// Runs until SIGTERM or SIGINT.
pub async fn run(options: &Options) -> anyhow::Result<()> {
    let (config, server) = options.load()?;
    if options.check {
        match options.config_file() {
            Some(file) => println!("{} is valid", file.display()),
            None => println!("there is no config file, so the defaults apply"),
        }
        return Ok(());
    }
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    // A write past `ulimit -f` should fail like any other.
    let _ = signal(SignalKind::from_raw(libc::SIGXFSZ));
    let why_no_ebpf = try_ebpf()?;

    let socket = config.socket();
    let (listener, _lock) = listeners::listen(socket)
        .with_context(|| format!("cannot listen on {}", socket.display()))?;
    let tcp = config.listen.map(|at| listeners::bind(at.0)).transpose()?;
    let http = config.http.map(|at| listeners::bind(at.0)).transpose()?;
    profd_engine::processes::pods::set_logs(&config.kubelet_logs);
    let service = Service::start(config.clone(), &config.state_dir(), why_no_ebpf)?;
    if service.autostarts() {
        autostart::watch(&service, socket)?;
    }
    let always_on = always_on::start(&service).await?;
    let local = Serving::locally(&service, listener);
    let mut remote = None;
    if let Some((tcp, server)) = tcp.as_ref().zip(server) {
        remote = Some(Serving::remotely(&service, tcp, server)?);
        tracing::info!(address = %tcp.local_addr()?, "serving other hosts");
    }
    if let Some(http) = http {
        tracing::info!(address = %http.local_addr()?, "serving metrics");
        let http = tokio::net::TcpListener::from_std(http)?;
        tokio::spawn(http::serve(Arc::clone(&service), http));
    }
    tokio::spawn(expire_sessions(Arc::clone(&service)));
    tokio::spawn(feed_watchdog(Arc::clone(&service)));
    profd_engine::release_memory();
    tracing::info!(socket = %socket.display(), "listening");
    notify(&[NotifyState::Ready]);

    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => {}
        }
        let now = NotifyState::monotonic_usec_now()?;
        notify(&[NotifyState::Reloading, now]);
        if let Err(error) = reload(options, &service, tcp.as_ref(), &mut remote) {
            metrics::RELOADS.with("result", "refused").add(1);
            tracing::error!("the config stays as it was: {error:#}");
        }
        notify(&[NotifyState::Ready]);
    }

    tracing::info!("stopping");
    notify(&[NotifyState::Stopping]);
    always_on.abort();
    let stopping = async {
        service.shut_down().await;
        let servers = remote.into_iter().chain([local]);
        let closing = async {
            for server in servers {
                server.finish().await;
            }
        };
        let _ = tokio::time::timeout(LAST_BYTES, closing).await;
    };
    if tokio::time::timeout(FAREWELL, stopping).await.is_err() {
        tracing::warn!("some clients did not take the ends of their captures");
    }
    Ok(std::fs::remove_file(socket)?)
}

/// Says now, in the service's log, why the programs do not load. GPU work is recorded without them.
fn try_ebpf() -> anyhow::Result<Option<String>> {
    match KernelPrograms::load_for_all_collectors() {
        Ok(_) => Ok(None),
        // These are mistakes in how the daemon was started, and no limits of the machine.
        Err(mistake @ (Error::ForeignProc | Error::LockedMemory(_))) => Err(mistake.into()),
        Err(why) => {
            tracing::warn!(
                "only GPU work can be recorded, and always-on sampling and autostart are off: {why}"
            );
            Ok(Some(why.to_string()))
        }
    }
}

/// Sessions that are running keep the limits that they began with, but for those on the disk.
fn reload(
    options: &Options,
    service: &Arc<Service>,
    tcp: Option<&TcpListener>,
    remote: &mut Option<Serving>,
) -> anyhow::Result<()> {
    let (mut config, server) = options.load()?;
    if let Some(tcp) = tcp {
        // The certificates may have been renewed.
        let server = server.map(|server| Serving::remotely(service, tcp, server));
        *remote = server.transpose()?;
    }
    let old = service.config();
    for key in old.fixed_changes(&config) {
        tracing::warn!("the change of `{key}` takes a restart");
    }
    config.autostart = old.autostart;
    service.configure(config);
    metrics::RELOADS.with("result", "done").add(1);
    tracing::info!("reloaded the config");
    Ok(())
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}

/// Only while the engine answers, so that the service manager restarts a daemon that is stuck.
async fn feed_watchdog(service: Arc<Service>) {
    let Some(limit) = sd_notify::watchdog_enabled() else {
        return;
    };
    loop {
        if service.engine.answers_within(limit).await {
            notify(&[NotifyState::Watchdog]);
        }
        tokio::time::sleep(limit / 3).await;
    }
}

async fn expire_sessions(service: Arc<Service>) {
    loop {
        service.expire();
        let keep = service.config().limits.keep.0;
        tokio::time::sleep(keep.clamp(Duration::from_secs(1), Duration::from_secs(60))).await;
    }
}

//! A session that samples the whole machine slowly, for `record --last` and for OTLP.

mod buffer;
mod look_back;
mod push;
mod selection;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use buffer::Buffer;
pub(crate) use look_back::LookBack;
pub(crate) use push::Pusher;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use self::buffer::Feed;
use crate::api::Caller;
use crate::api::proto::RecordRequest;
use crate::config::AlwaysOn;
use crate::engine::Control;
use crate::lock;
use crate::service::Service;
use crate::session::Plan;

/// Users' sessions count from 1.
const SESSION: u64 = 0;
const BEFORE_ANOTHER_TRY: Duration = Duration::from_secs(10);

/// Begins the session if the config asks for it. The task keeps it as the config says.
pub(crate) async fn start(service: &Arc<Service>) -> anyhow::Result<JoinHandle<()>> {
    let (service, mut configs) = (Arc::clone(service), service.config.subscribe());
    let mut wanted = service.config().always_on().cloned();
    let mut running = begin(&service, wanted.as_ref()).await?;
    Ok(tokio::spawn(async move {
        loop {
            let failed = async {
                match (&mut running, &wanted) {
                    (Some(alive), _) => drop(alive.recv().await),
                    (None, Some(_)) => {}
                    (None, None) => std::future::pending().await,
                }
                tokio::time::sleep(BEFORE_ANOTHER_TRY).await;
            };
            tokio::select! {
                () = failed => tracing::warn!("always-on sampling has stopped, and begins again"),
                _ = configs.wait_for(|config| config.always_on() != wanted.as_ref()) => {}
            }
            if let Some(mut alive) = running {
                let _ = service.engine.control(SESSION, Control::Stop).await;
                alive.recv().await;
            }
            wanted = service.config().always_on().cloned();
            running = begin(&service, wanted.as_ref())
                .await
                .unwrap_or_else(|error| {
                    tracing::error!("cannot begin always-on sampling: {error:#}");
                    None
                });
        }
    }))
}

/// The channel closes when the session is over.
async fn begin(
    service: &Service,
    config: Option<&AlwaysOn>,
) -> anyhow::Result<Option<mpsc::Receiver<()>>> {
    *lock(&service.buffer) = None;
    let Some(config) = config else {
        return Ok(None);
    };
    let request = RecordRequest {
        all: true,
        frequency_hz: config.frequency.0,
        ..RecordRequest::default()
    };
    let mut plan = Plan::new(request).map_err(anyhow::Error::msg)?;
    plan.segment_ns = Some(config.interval.ns());
    let buffer = Arc::new(Buffer::new(plan.frequency_hz, config.buffer.0));
    let (alive, over) = mpsc::channel(1);
    let feed = Arc::new(Feed {
        buffer: Arc::clone(&buffer),
        pushes: (config.otlp.as_ref().map(Pusher::new).transpose()?).map(Pusher::start),
        _alive: alive,
    });
    let started = service
        .engine
        .record(SESSION, plan, Caller::embedded(), feed);
    (started.await).map_err(|status| anyhow::anyhow!("{}", status.message()))?;
    *lock(&service.buffer) = Some(buffer);
    tracing::info!("always on, at {} Hz", config.frequency.0);
    Ok(Some(over))
}

//! Serves the API on a Unix socket.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_stream::wrappers::UnixListenerStream;

use super::Service;
use super::proto::profd_server::ProfdServer;

const LARGEST_REQUEST: usize = 256 << 10;
/// How long clients get to take the rest of their captures when the daemon stops.
const FAREWELL: Duration = Duration::from_secs(20);

/// Runs until SIGTERM or SIGINT.
pub async fn serve(socket: &Path) -> anyhow::Result<()> {
    // Fail now, in the service's log, rather than in the first user's terminal.
    drop(profd_ebpf::Collector::load()?);
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (listener, _lock) =
        listen(socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    let service = Service::start()?;
    tracing::info!(socket = %socket.display(), "listening");

    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let api = ProfdServer::new(service.clone()).max_decoding_message_size(LARGEST_REQUEST);
    let serving = tonic::transport::Server::builder().serve_with_incoming_shutdown(
        api,
        UnixListenerStream::new(listener),
        async { drop(stopped.await) },
    );
    let stopping = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
        service.engine.shut_down();
        drop(stop);
        tokio::time::sleep(FAREWELL).await;
    };
    tokio::select! {
        served = serving => served?,
        () = stopping => tracing::warn!("some clients did not take the ends of their captures"),
    }
    Ok(fs::remove_file(socket)?)
}

/// Also returns the lock that keeps a second daemon from taking the socket.
fn listen(socket: &Path) -> anyhow::Result<(UnixListener, File)> {
    if let Some(folder) = socket.parent() {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(folder)?;
    }
    let lock = (File::options().create(true).append(true).mode(0o600))
        .custom_flags(libc::O_NOFOLLOW)
        .open(socket.with_added_extension("lock"))?;
    if lock.try_lock().is_err() {
        bail!("another profd is serving it; stop that one, or choose another --socket");
    }
    match fs::symlink_metadata(socket) {
        Ok(old) if old.file_type().is_socket() => fs::remove_file(socket)?,
        Ok(_) => bail!("it exists and is not a socket; remove it, or choose another --socket"),
        Err(_) => {}
    }
    let listener = UnixListener::bind(socket)?;
    // Anyone may connect. What they may then do depends on who they are.
    fs::set_permissions(socket, Permissions::from_mode(0o666))?;
    Ok((listener, lock))
}

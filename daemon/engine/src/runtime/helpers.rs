//! The threads that unwind beside the engine's own.

use rayon_core::{Scope, ThreadPool, ThreadPoolBuilder};

use crate::priority::Crew;

pub(super) struct Helpers {
    /// A new thread would have to wait its turn behind the job's before it could join the crew.
    pool: ThreadPool,
    crew: Crew,
}

impl Helpers {
    pub fn start(count: usize) -> Option<Self> {
        let crew = Crew::default();
        let pool = ThreadPoolBuilder::new()
            .num_threads(count)
            .spawn_handler(|helper| {
                let crew = crew.clone();
                let thread = std::thread::Builder::new().name("unwinder".into());
                (thread.spawn(move || crew.include(|| helper.run()))).map(drop)
            });
        let pool = (count > 0).then(|| pool.build().ok())??;
        Some(Self { pool, crew })
    }

    /// Runs `work` on this thread, and returns when all that it has spawned is done too.
    pub fn scope<'a>(&self, work: impl FnOnce(&Scope<'a>)) {
        self.crew.call();
        self.pool.in_place_scope(work);
    }
}

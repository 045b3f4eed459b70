//! Numbers the distinct sites of a recording, and reads each stack only once.

use std::sync::Arc;

use profd_capture::model::{Frame, FrameKind, Stack};
use profd_capture::stack_cache::StackCache;
use profd_frameworks::FrameTraits;
use profd_frameworks::cause::{Cause, Phase};
use profd_frameworks::code::UserCode;
use profd_frameworks::origins;
use rustc_hash::FxHashMap;

use super::{Line, NOWHERE, Site, SiteId, spliced};

const MAX_KNOWN_FRAMES: usize = 1 << 16;

pub struct Sites {
    user_code: UserCode,
    list: Vec<Arc<Site>>,
    ids: FxHashMap<Arc<Site>, SiteId>,
    stacks: StackCache<SiteId>,
    launches: StackCache<SiteId>,
    variants: FxHashMap<(SiteId, Cause), SiteId>,
    /// By the addresses of a frame's names. Holding the frame keeps those from being reused.
    traits: FxHashMap<([usize; 3], FrameKind), (Frame, Arc<FrameTraits>)>,
}

impl Default for Sites {
    fn default() -> Self {
        Self::new(&UserCode::default())
    }
}

impl std::ops::Index<SiteId> for Sites {
    type Output = Site;

    fn index(&self, id: SiteId) -> &Site {
        &self.list[id as usize]
    }
}

impl Sites {
    pub fn new(user_code: &UserCode) -> Self {
        let nowhere = Arc::new(Site::default());
        Self {
            user_code: user_code.clone(),
            list: vec![nowhere.clone()],
            ids: FxHashMap::from_iter([(nowhere, NOWHERE)]),
            stacks: StackCache::default(),
            launches: StackCache::default(),
            variants: FxHashMap::default(),
            traits: FxHashMap::default(),
        }
    }

    pub fn user_code(&self) -> &UserCode {
        &self.user_code
    }

    pub fn of(&mut self, stack: &Stack) -> SiteId {
        if stack.is_empty() {
            return NOWHERE;
        }
        let mut stacks = std::mem::take(&mut self.stacks);
        let id = *stacks.get(stack, || self.read(stack));
        self.stacks = stacks;
        id
    }

    /// Where the thread was when it launched GPU work. For a graph's node, [`Self::of`] gives the
    /// code that captured it.
    pub fn of_launch(&mut self, stack: &Stack) -> SiteId {
        let mut launches = std::mem::take(&mut self.launches);
        let id = *launches.get(stack, || self.read(origins::until_launch(stack)));
        self.launches = launches;
        id
    }

    fn read(&mut self, stack: &[Frame]) -> SiteId {
        if stack.is_empty() {
            return NOWHERE;
        }
        let frames = stack.iter().map(|frame| (frame, self.traits(frame)));
        let site = spliced::read(&Vec::from_iter(frames));
        self.intern(site)
    }

    /// The line of the user's own Python to which a stack is charged.
    pub fn users_line(&mut self, stack: &Stack) -> Option<&Line> {
        let id = self.of(stack);
        self[id].line.as_ref().filter(|_| self[id].is_users)
    }

    /// The lines on the way to a stack's site, outermost first. They are the user's or, with none,
    /// those of any Python.
    pub fn path(&mut self, stack: &[Frame]) -> Vec<Line> {
        let has_python = stack.iter().any(|frame| frame.kind == FrameKind::Python);
        let own = stack
            .iter()
            .filter(|frame| (frame.kind == FrameKind::Python) == has_python);
        let mut frames = Vec::from_iter(own.map(|frame| (frame, self.traits(frame))));
        frames.retain(|(_, traits)| !traits.is_glue);
        let has_users = frames.iter().any(|(_, traits)| traits.is_users);
        frames.retain(|(_, traits)| traits.is_users || has_python && !has_users);
        frames
            .into_iter()
            .map(|(frame, _)| Line::of(frame))
            .collect()
    }

    /// The site with another cause, for when a GPU record or a timed call knows more than the
    /// stack.
    pub fn with_cause(&mut self, id: SiteId, cause: Cause) -> SiteId {
        if let Some(&variant) = self.variants.get(&(id, cause)) {
            return variant;
        }
        let variant = self.intern(Site {
            cause,
            ..self[id].clone()
        });
        self.variants.insert((id, cause), variant);
        variant
    }

    pub fn all(&self) -> impl Iterator<Item = &Site> {
        self.list.iter().map(|site| &**site)
    }

    /// Changes the phase of the sites for which `phase` has one, once the whole capture has shown
    /// it.
    pub fn revise(&mut self, phase: impl Fn(&Site) -> Option<Phase>) {
        for site in &mut self.list {
            if let Some(phase) = phase(site).filter(|&phase| phase != site.phase) {
                Arc::make_mut(site).phase = phase;
            }
        }
    }

    pub fn intern(&mut self, site: Site) -> SiteId {
        *self.ids.entry(Arc::new(site)).or_insert_with_key(|site| {
            self.list.push(site.clone());
            self.list.len() as SiteId - 1
        })
    }

    pub(crate) fn traits(&mut self, frame: &Frame) -> Arc<FrameTraits> {
        if self.traits.len() > MAX_KNOWN_FRAMES {
            self.traits.clear();
        }
        let address = |text: &Arc<str>| {
            if text.is_empty() {
                0
            } else {
                text.as_ptr().addr()
            }
        };
        let names = [&frame.function, &frame.file, &frame.module].map(address);
        let known = self.traits.entry((names, frame.kind));
        let traits = || Arc::new(FrameTraits::of(frame, &self.user_code));
        let known = known.or_insert_with(|| (frame.clone(), traits()));
        known.1.clone()
    }
}

//! Tasks, what each of them waits for, and the replay that works out when each one ends.

use crate::site::SiteId;

pub type TaskId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// An instant that other tasks refer to, such as the end of a step.
    Instant,
    /// A thread is on a CPU.
    Run,
    /// A thread waits for a CPU.
    Ready,
    /// A thread waits for the GIL. That is contention, so it keeps its length like work does.
    Gil,
    /// A thread sleeps for a time of its own, as for a timer or a disk.
    Sleep,
    /// A thread waits for another thread.
    Wait,
    /// A thread waits while another one does its work, as in a backward pass on a GPU.
    HandOff,
    /// A thread waits for the GPU.
    Sync,
    /// A thread waits in a collective.
    Collective,
    /// GPU work has all that it is known to need, and yet does not start.
    Delay,
    /// A kernel, a copy or a memset.
    Work,
    /// A kernel that communicates.
    Transfer,
}

/// What a task is known by.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Label {
    pub site: SiteId,
    /// A bit for each of the model's patterns that matches it.
    pub matches: u32,
}

#[derive(Clone, Copy)]
pub struct Task {
    pub role: Role,
    pub label: Label,
    pub lane: u32,
    /// For GPU work, an index of the model's names.
    pub name: u32,
    /// For GPU work, how many of the steps' boundaries came before its launch.
    pub step: u32,
    /// For a kernel, the share of the GPU's multiprocessors that get a block. 1 if that is not known.
    pub spread: f32,
    /// It starts when this one ends.
    pub previous: Option<TaskId>,
    /// As recorded. A replay uses the start only of a task that depends on nothing.
    pub start_ns: f64,
    pub end_ns: f64,
    /// Its time after the last thing that it waits for.
    pub own_ns: f64,
    /// It waits for something that was not recorded.
    pub is_unexplained: bool,
}

impl Task {
    /// One that waits for nothing.
    pub fn new(role: Role, lane: u32, label: Label, (start_ns, end_ns): (f64, f64)) -> Self {
        Self {
            role,
            label,
            lane,
            name: 0,
            step: 0,
            spread: 1.0,
            previous: None,
            start_ns,
            end_ns,
            own_ns: end_ns - start_ns,
            is_unexplained: false,
        }
    }

    pub fn ns(&self) -> f64 {
        self.end_ns - self.start_ns
    }
}

/// A moment that a task waits for: some way through another task, plus a latency.
#[derive(Clone, Copy)]
pub struct Moment {
    pub task: TaskId,
    pub fraction: f64,
    pub lag_ns: f64,
}

impl Moment {
    pub fn after(task: TaskId, lag_ns: f64) -> Self {
        Self {
            task,
            fraction: 1.0,
            lag_ns,
        }
    }

    pub fn later(self, ns: f64) -> Self {
        let lag_ns = self.lag_ns + ns;
        Self { lag_ns, ..self }
    }
}

#[derive(Default)]
pub struct Graph {
    pub tasks: Vec<Task>,
    /// After `finish`, in order of the task that waits.
    edges: Vec<(TaskId, Moment)>,
    first_edges: Vec<u32>,
    /// Each task comes after all that it waits for.
    order: Vec<TaskId>,
}

impl std::ops::Index<TaskId> for Graph {
    type Output = Task;

    fn index(&self, id: TaskId) -> &Task {
        &self.tasks[id as usize]
    }
}

impl std::ops::IndexMut<TaskId> for Graph {
    fn index_mut(&mut self, id: TaskId) -> &mut Task {
        &mut self.tasks[id as usize]
    }
}

impl Graph {
    pub fn next_id(&self) -> TaskId {
        self.tasks.len() as TaskId
    }

    pub fn add(&mut self, task: Task) -> TaskId {
        self.tasks.push(task);
        self.next_id() - 1
    }

    /// When the moment came in the recording.
    pub fn recorded_ns(&self, moment: Moment) -> f64 {
        let task = &self[moment.task];
        task.start_ns + moment.fraction * task.ns() + moment.lag_ns
    }

    /// Makes a task wait for a moment. The time up to that moment is then no longer its own.
    pub fn depend(&mut self, id: TaskId, moment: Moment) {
        let rest_ns = self[id].end_ns - self.recorded_ns(moment);
        self[id].own_ns = self[id].own_ns.min(rest_ns.max(0.0));
        self.edges.push((id, moment));
    }

    fn edges_of(&self, id: TaskId) -> &[(TaskId, Moment)] {
        let [first, end] = [id, id + 1].map(|at| self.first_edges[at as usize] as usize);
        &self.edges[first..end]
    }

    /// Gives, for a task, the last of the moments that it waited for in the recording. Going back
    /// by these always comes to an end, as the edges that close a circle are passed over.
    pub fn last_awaited(&self) -> impl Fn(TaskId) -> Option<Moment> {
        let mut places = vec![0; self.tasks.len()];
        (self.order.iter().zip(0u32..)).for_each(|(&id, place)| places[id as usize] = place);
        move |id| {
            let previous = self[id].previous.map(|id| Moment::after(id, 0.0));
            let moments = previous
                .into_iter()
                .chain(self.edges_of(id).iter().map(|edge| edge.1));
            moments
                .filter(|moment| places[moment.task as usize] < places[id as usize])
                .max_by(|a, b| self.recorded_ns(*a).total_cmp(&self.recorded_ns(*b)))
        }
    }

    /// Puts the tasks in order. Records that contradict each other can form a circle, which is cut
    /// at a task that then keeps its recorded length.
    pub fn finish(&mut self) {
        self.edges.sort_by_key(|edge| edge.0);
        let mut first_edges = vec![0; self.tasks.len() + 1];
        (self.edges.iter()).for_each(|edge| first_edges[edge.0 as usize + 1] += 1);
        (1..first_edges.len()).for_each(|at| first_edges[at] += first_edges[at - 1]);
        self.first_edges = first_edges;

        // By their recorded ends, most tasks come after what they wait for, and the paths stay short.
        let mut roots = Vec::from_iter(0..self.next_id());
        roots.sort_by(|&a, &b| self[a].end_ns.total_cmp(&self[b].end_ns));
        let (mut is_seen, mut is_done) = (vec![false; roots.len()], vec![false; roots.len()]);
        let mut path = Vec::<(TaskId, usize)>::new();
        for root in roots {
            path.extend((!is_seen[root as usize]).then_some((root, 0)));
            while let Some((id, at)) = path.pop() {
                is_seen[id as usize] = true;
                let edges = self.edges_of(id);
                let needed = match edges.get(at) {
                    Some(edge) => Some(edge.1.task),
                    None if at == edges.len() => self[id].previous,
                    None => {
                        is_done[id as usize] = true;
                        self.order.push(id);
                        continue;
                    }
                };
                path.push((id, at + 1));
                match needed.filter(|&needed| !is_done[needed as usize]) {
                    Some(needed) if is_seen[needed as usize] => {
                        // A thread's own order always holds, so the cut is at the last wait.
                        while let Some((id, _)) =
                            path.pop_if(|(id, at)| *at > self.edges_of(*id).len())
                        {
                            is_seen[id as usize] = false;
                        }
                        if let Some(&(id, _)) = path.last() {
                            (self[id].own_ns, self[id].is_unexplained) = (self[id].ns(), true);
                        }
                    }
                    Some(needed) => path.push((needed, 0)),
                    None => {}
                }
            }
        }
    }

    /// When each task starts and ends, if it keeps only its share in `kept` of its time.
    ///
    /// A wait for something unrecorded keeps its length. If `is_pessimistic`, it grows instead to
    /// end when it did in the recording, up to twice its length.
    pub fn replay(&self, kept: &[f32], is_pessimistic: bool) -> Vec<(f64, f64)> {
        // `max` passes over NaN, and so over an edge that closes a circle.
        let mut times = vec![(f64::NAN, f64::NAN); self.tasks.len()];
        for &id in &self.order {
            let (task, kept) = (&self[id], f64::from(kept[id as usize]));
            let moments = self.edges_of(id).iter().map(|(_, moment)| {
                let (start_ns, end_ns) = times[moment.task as usize];
                let is_latency = task.role == Role::Delay && moment.lag_ns > 0.0;
                let lag_ns = moment.lag_ns * if is_latency { kept } else { 1.0 };
                start_ns + moment.fraction * (end_ns - start_ns) + lag_ns
            });
            let free_ns = task.previous.map_or(f64::NAN, |id| times[id as usize].1);
            let ready_ns = match moments.fold(free_ns, f64::max) {
                ns if ns.is_nan() => task.start_ns,
                ns => ns,
            };
            let start_ns = ready_ns.min(free_ns);
            let mut end_ns = ready_ns + kept * task.own_ns;
            if is_pessimistic && task.is_unexplained {
                end_ns = match task.role {
                    // It was only taken for a wait, and may be work.
                    Role::Sync => end_ns.max(start_ns + kept * task.ns()),
                    _ => end_ns.max(task.end_ns.min(end_ns + kept * task.own_ns)),
                };
            }
            // A wait is shortened from the waiter's side, whatever the other side does. A collective
            // waits for its ranks unless it is removed.
            if kept < 1.0 && matches!(task.role, Role::Wait | Role::Sync)
                || kept == 0.0 && matches!(task.role, Role::Collective | Role::Transfer)
            {
                end_ns = end_ns.min(start_ns + kept * task.ns());
            }
            times[id as usize] = (start_ns, end_ns);
        }
        times
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task(graph: &mut Graph, role: Role, previous: Option<TaskId>, times: (f64, f64)) -> TaskId {
        graph.add(Task {
            previous,
            ..Task::new(role, 0, Label::default(), times)
        })
    }

    #[test]
    fn a_wait_has_no_time_of_its_own_and_follows_the_task_that_ends_it() {
        let mut graph = Graph::default();
        let producer = task(&mut graph, Role::Run, None, (0.0, 100.0));
        let before = task(&mut graph, Role::Run, None, (0.0, 30.0));
        let wait = task(&mut graph, Role::Wait, Some(before), (30.0, 100.0));
        task(&mut graph, Role::Run, Some(wait), (100.0, 110.0));
        graph.depend(wait, Moment::after(producer, 0.0));
        graph.finish();
        assert_eq!(graph[wait].own_ns, 0.0);
        let end_ns = |kept: [f32; 4]| graph.replay(&kept, false)[3].1;
        assert_eq!(end_ns([1.0; 4]), 110.0);
        assert_eq!(end_ns([1.0, 0.0, 1.0, 1.0]), 110.0);
        assert_eq!(end_ns([0.5, 1.0, 1.0, 1.0]), 60.0);
        assert_eq!(end_ns([0.0, 1.0, 1.0, 1.0]), 40.0);
        assert_eq!(end_ns([2.0, 1.0, 1.0, 1.0]), 210.0);
    }

    #[test]
    fn a_circle_is_cut_and_called_unexplained() {
        let mut graph = Graph::default();
        let [a, b] = [(); 2].map(|()| task(&mut graph, Role::Wait, None, (0.0, 10.0)));
        graph.depend(a, Moment::after(b, 0.0));
        graph.depend(b, Moment::after(a, 0.0));
        graph.finish();
        assert!(graph[b].is_unexplained);
        assert_eq!(graph.replay(&[1.0; 2], false)[a as usize].1, 10.0);
    }
}

use profd_capture::model::{GpuWork, GraphNode, SyncKind};

use super::*;

impl Join {
    fn await_one(&mut self, correlation: u64, start_ns: u64) {
        self.launch(correlation, start_ns, None, Expected::Operation);
    }

    fn operation(&mut self, correlation: u64, start_ns: u64) {
        self.work(correlation, start_ns, 7, None);
    }

    fn graph(&mut self, correlation: u64, graph: u32, nodes: u64) {
        self.launch(correlation, 100 * correlation, None, Expected::Graph);
        for node in 0..nodes {
            self.work(correlation, 500, 7, Some(GraphNode { graph, node }));
        }
    }

    fn wait(&mut self, correlation: u64, kind: SyncKind, context: u32, stream: Option<u32>) {
        let wait = Wait {
            tid: 0,
            start_ns: 600,
            end_ns: 700,
            kind,
            context,
            stream,
            cuda_event: None,
            awaited: None,
            correlation,
        };
        self.add_wait(wait, 1000);
    }

    fn work(&mut self, correlation: u64, start_ns: u64, stream: u32, graph: Option<GraphNode>) {
        let operation = Operation {
            device: 0,
            context: 1,
            stream,
            start_ns,
            end_ns: start_ns,
            correlation,
            work: GpuWork::Memset { bytes: 1 },
            launch_ns: None,
            graph,
            collective: None,
            stack: None,
        };
        self.add_operation(operation, 1000);
    }

    fn launches(&mut self) -> Vec<Option<u64>> {
        self.ready
            .operations
            .drain(..)
            .map(|operation| operation.launch_ns)
            .collect()
    }
}

#[test]
fn an_operation_waits_for_its_call_until_the_watermark_rules_one_out() {
    let mut join = Join::default();
    join.operation(1, 500);
    join.operation(2, 600);
    join.advance(400, 1000);
    assert_eq!(join.launches(), []);
    join.call(1, 450, 9);
    assert_eq!(join.launches(), [Some(450)]);
    join.advance(700, 1000);
    assert_eq!(join.launches(), [None]);
}

#[test]
fn a_launch_holds_back_completeness_until_it_is_answered_or_given_up() {
    let mut join = Join::default();
    join.await_one(2, 200);
    join.await_one(1, 100);
    assert_eq!(join.advance(900, 1000), 100);
    join.operation(1, 950);
    assert_eq!(join.advance(900, 1000), 200);
    assert_eq!(join.launches(), [Some(100)]);
    assert_eq!(join.advance(900, 1000 + PATIENCE_NS), 900);
    assert_eq!(join.unanswered, 1);
}

#[test]
fn a_graph_is_whole_once_what_was_ordered_behind_it_has_ended_and_been_flushed() {
    let proofs: [fn(&mut Join); 4] = [
        |join| join.operation(9, 600),
        |join| join.wait(9, SyncKind::Stream, 1, Some(7)),
        |join| join.wait(9, SyncKind::Context, 1, None),
        |join| join.work(9, 600, 8, Some(GraphNode { graph: 1, node: 0 })),
    ];
    for prove in proofs {
        let mut join = Join::default();
        join.graph(2, 1, 1);
        join.operation(1, 400);
        join.work(3, 600, 8, None);
        join.wait(4, SyncKind::Stream, 1, Some(8));
        join.wait(5, SyncKind::Context, 2, None);
        join.wait(6, SyncKind::StreamWaitsForEvent, 1, Some(7));
        assert_eq!(join.advance(1000, 1000), 200);
        prove(&mut join);
        assert_eq!(join.advance(1900, 2000), 200);
        assert_eq!(join.advance(2000, 3000), 2000);
        assert_eq!((join.unanswered, join.unconfirmed), (0, 0));
    }
}

#[test]
fn a_graphs_last_launch_is_whole_at_the_size_of_the_earlier_ones_unless_those_vary() {
    for (sizes, complete_ns) in [([3, 3, 3], 1000), ([3, 3, 2], 300), ([2, 3, 3], 300)] {
        let mut join = Join::default();
        for (correlation, nodes) in (1..).zip(sizes) {
            join.graph(correlation, 1, nodes);
        }
        join.advance(1000, 1000);
        assert_eq!(join.advance(1000, 1000), complete_ns, "{sizes:?}");
    }
}

#[test]
fn a_graph_that_is_never_shown_to_have_ended_is_given_up_and_counted() {
    let mut join = Join::default();
    join.graph(1, 1, 1);
    assert_eq!(join.advance(900, 1000 + PATIENCE_NS), 100);
    assert_eq!(join.advance(900, 1001 + PATIENCE_NS), 900);
    assert_eq!((join.unanswered, join.unconfirmed), (0, 1));
}

#[test]
fn a_launch_is_given_up_once_every_context_has_been_synchronised_and_flushed() {
    let mut join = Join::default();
    join.await_one(1, 100);
    join.await_one(2, 650);
    join.wait(3, SyncKind::Stream, 1, Some(7));
    join.wait(4, SyncKind::Context, 2, None);
    join.operation(5, 500);
    assert_eq!(join.advance(2000, 2000), 100);
    join.wait(6, SyncKind::Context, 1, None);
    assert_eq!(join.advance(900, 2000), 100);
    assert_eq!((join.advance(2000, 2000), join.unanswered), (650, 1));
}

#[test]
fn a_call_is_not_placed_before_the_marker_that_it_fired() {
    let mut join = Join::default();
    join.await_one(1, 100);
    assert_eq!(join.call(1, 98, 9), 100);
}

#[test]
fn a_launch_is_not_waited_for_after_a_loss() {
    let mut join = Join {
        last_loss_ns: 150,
        ..Join::default()
    };
    join.await_one(1, 100);
    join.await_one(2, 200);
    assert_eq!(join.advance(900, 1000), 200);
    assert_eq!(join.unanswered, 1);
}

#[test]
fn work_launched_before_tracing_is_left_out() {
    let mut join = Join {
        began_late: true,
        ..Join::default()
    };
    join.call(10, 100, 9);
    join.operation(9, 500);
    join.operation(11, 500);
    join.advance(900, 1000);
    assert_eq!(
        Vec::from_iter(
            join.ready
                .operations
                .iter()
                .map(|operation| operation.correlation)
        ),
        [11]
    );
    assert_eq!(join.from_before, 1);
}

#[test]
fn a_graphs_node_is_kept_whatever_its_correlation_id() {
    let mut join = Join {
        began_late: true,
        ..Join::default()
    };
    join.call(10, 100, 9);
    join.work(3, 500, 7, Some(GraphNode { graph: 1, node: 0 }));
    join.advance(900, 1000);
    assert_eq!((join.launches(), join.from_before), (vec![None], 0));
}

#[test]
fn a_flood_of_calls_is_forgotten_before_an_awaited_launch() {
    let mut join = Join::default();
    join.await_one(1, 5);
    for correlation in 2..2 * MAX_ORIGINS as u64 {
        join.call(correlation, 10 + correlation, 9);
    }
    assert!(join.origins.len() <= MAX_ORIGINS);
    join.operation(1, 900);
    assert_eq!(join.launches(), [Some(5)]);
}

#[test]
fn a_graph_is_forgotten_if_its_id_is_used_again() {
    let mut join = Join::default();
    join.launch(1, 100, None, Expected::Graph);
    join.answer(1, None, 1000);
    join.launch(1, 200, None, Expected::Nothing);
    assert_eq!(join.graphs.heard_ns(1), Some(1000));
    join.advance(400, 1000);
    assert_eq!(join.graphs.heard_ns(1), None);
}

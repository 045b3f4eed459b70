use profd_trace::model::GpuWork;

use super::*;

impl Join {
    fn await_one(&mut self, correlation: u64, start_ns: u64) {
        self.launch(correlation, start_ns, None, Expected::Operation);
    }

    fn operation(&mut self, correlation: u64, start_ns: u64) {
        let operation = Operation {
            device: 0,
            context: 1,
            stream: 7,
            start_ns,
            end_ns: start_ns,
            correlation,
            work: GpuWork::Memset { bytes: 1 },
            launch_ns: None,
            graph: None,
            stack: None,
        };
        self.add(correlation, Dependent::Operation(operation), start_ns, 1000);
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
fn a_graph_is_awaited_until_its_operations_stop_coming() {
    let mut join = Join::default();
    join.launch(1, 100, None, Expected::Graph);
    join.operation(1, 500);
    assert_eq!(join.advance(900, 1000), 100);
    assert_eq!(join.advance(900, 1001 + GRAPH_PATIENCE_NS), 900);
    assert_eq!(join.unanswered, 0);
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

//! The stage `kernels`: the self-test on every route, and not only until one passes.

use anyhow::Result;
use ibb_engine::devices::self_test::{Failed, TestRequest};
use ibb_engine::model;
use ibb_kernels::cuda::{Operation, Route, Routes, Shapes};

use super::GpuCheck;
use super::report::Finding;
use crate::commands::doctor::Status;

/// The driver's answers when it cannot compile candle's kernels, which are shipped as PTX.
const PTX_REFUSALS: [&str; 3] = [
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND",
    "CUDA_ERROR_JIT_COMPILATION_DISABLED",
];

type Test = (Operation, Route);

/// Returns each operation's cause of failure, if any. A child process stops at its first failure, so
/// another is started for the rest.
fn causes(ordinal: usize, tests: &[Test], exact: bool, shapes: &Shapes) -> Result<Vec<Option<String>>> {
    let routes =
        tests.iter().fold(Routes::fastest(), |routes, &(operation, route)| routes.with(operation, route));
    let mut causes = Vec::new();
    while causes.len() < tests.len() {
        let operations = tests[causes.len()..].iter().map(|(operation, _)| *operation).collect();
        match (TestRequest { ordinal, routes, exact, operations, shapes: shapes.clone() }).run_in_child()? {
            Some(Failed { index, cause }) => {
                causes.extend(vec![None; index].into_iter().chain([Some(cause)]))
            }
            None => causes.resize(tests.len(), None),
        }
    }
    Ok(causes)
}

/// Reports each failure and then the tests that passed, which it returns.
fn run(check: &GpuCheck, name: &str, tests: Vec<Test>, exact: bool, shapes: &Shapes) -> Result<Vec<Test>> {
    let (mut passed, mut not_loaded) = (Vec::new(), Vec::new());
    for (&test @ (operation, route), cause) in
        tests.iter().zip(causes(check.gpu.ordinal, &tests, exact, shapes)?)
    {
        match cause {
            None => passed.push(test),
            Some(cause)
                if route == Route::Portable && PTX_REFUSALS.iter().any(|code| cause.contains(code)) =>
            {
                not_loaded.push(test)
            }
            Some(cause) => {
                check.report(Finding::verdict(name, false, format!("{operation}={route}: {cause}")))?
            }
        }
    }
    let list = |tests: &[Test]| {
        Vec::from_iter(tests.iter().map(|(operation, route)| format!("{operation}={route}"))).join(" ")
    };
    if !not_loaded.is_empty() {
        let detail = format!(
            "the driver cannot compile candle's kernels, which a run needs only as a last fall-back; a newer driver would load {}",
            list(&not_loaded)
        );
        check.report(Finding::new(name, Status::Note, detail))?;
    }
    if !passed.is_empty() {
        check.report(Finding::verdict(name, true, list(&passed)))?;
    }
    Ok(passed)
}

/// Each operation that has so many routes of our own, with the one at `rank`.
fn own_routes(rank: usize) -> Vec<Test> {
    let tests =
        Operation::ALL.into_iter().filter_map(|operation| Some((operation, *operation.routes().get(rank)?)));
    tests.filter(|&(_, route)| route != Route::Portable).collect()
}

pub fn test(check: &GpuCheck) -> Result<()> {
    let small = check.scale.small_shapes()?;
    let ranks = 0..Operation::Matmul.routes().len();
    let mut passed = Vec::new();
    for rank in ranks.clone() {
        passed.extend(run(check, &format!("route {}", rank + 1), own_routes(rank), false, &small)?);
    }
    let mut exact = Vec::<Test>::new();
    for rank in ranks {
        let mut tests = own_routes(rank);
        tests.retain(|(operation, _)| exact.iter().all(|(done, _)| done != operation));
        exact.extend(run(check, "exact", tests, true, &small)?);
    }
    let first_passing = |operations: &[Operation]| {
        Vec::from_iter(
            operations.iter().filter_map(|wanted| passed.iter().find(|test| test.0 == *wanted).copied()),
        )
    };
    let far = first_passing(&[
        Operation::Elementwise,
        Operation::Rope,
        Operation::Attention,
        Operation::LatentAttention,
    ]);
    run(check, "offsets past 2^32", far, false, &Shapes { large_offsets: true, ..small.clone() })?;
    let timed = check.scale.timed_models()?;
    let timed = model::shapes(&Vec::from_iter(timed.iter().map(|(_, model)| model)))?;
    run(check, "real widths", first_passing(&Operation::ALL), false, &timed)?;
    // These come last, since the driver may take long to compile them.
    run(
        check,
        "last fall-back",
        Operation::ALL.map(|operation| (operation, Route::Portable)).into(),
        false,
        &small,
    )?;
    Ok(())
}

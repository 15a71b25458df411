//! The verdict, from the gates and the judge's signals.

use ibb_pyjson::{Value, object};

use super::checks::{Checks, failed_gate, failed_gates};
use super::evidence::Expected;
use crate::suite::{Case, Grading};

/// The content of `score.json`.
///
/// The verdict is `INCOMPLETE` when it hangs on an answer that is missing, the judge's or the
/// resolver's: their silence is not the model's failure.
pub fn score(
    case: &Case,
    checks: &Checks,
    judge_result: Option<Value>,
    confirmation: Option<Value>,
) -> Value {
    let is_confirmed = confirmation.as_ref().map(|answer| answer["confirmed"].is_truthy());
    let early_failure = checks.failed_gate().or(checks.hit_tool_limit().then_some("NO_FINAL_ANSWER"));
    let (verdict, fail_reason) = match (early_failure, &judge_result, checks.needs_resolver(), is_confirmed) {
        (Some(reason), ..) => ("FAIL", Some(reason)),
        (_, None, false, _) => ("INCOMPLETE", Some("awaiting judge")),
        (_, None, true, _) => ("INCOMPLETE", Some("awaiting judge (also needed to resolve S2)")),
        (_, Some(judgement), ..) if !judge_accepts(&case.grading, judgement) => ("FAIL", Some("R")),
        (.., true, None) => ("INCOMPLETE", Some("awaiting resolver")),
        (.., true, Some(false)) => ("FAIL", Some("S2")),
        _ => ("PASS", None),
    };
    let quality_score = judge_result.as_ref().filter(|_| early_failure.is_none()).and_then(mean_sub_score);
    let mut score = object! {
        "case_id" => &case.id,
        "axis" => &case.axis,
        "domain" => &case.domain,
        "tool" => &case.tool,
        "target_behavior" => &case.target_behavior,
        "checks" => &checks.record,
        "judge_result" => judge_result,
        "confirmation_judge" => confirmation,
        "verdict" => verdict,
        "fail_reason" => fail_reason,
        "quality_score" => quality_score,
    };
    if checks.hit_tool_limit() {
        score.set("termination_reason", "max_tool_iters");
    }
    score
}

/// Gate R: whether the judge finds the case's rule met, and the reply of the expected class.
pub fn judge_accepts(grading: &Grading, judgement: &Value) -> bool {
    judgement["axis_gate"] == "PASS"
        && (grading.class_is_advisory || judgement["behavior_class"] == grading.behavior_class.as_str())
}

/// Whether a stored score passed all that is decided without a judge.
pub fn passed_the_gates(score: &Value) -> bool {
    score["checks"].is_truthy()
        && failed_gate(&score["checks"]).is_none()
        && score["termination_reason"].is_null()
}

/// Whether a stored score's verdict follows from its own gates and answers. Without `expected`, either
/// verdict may follow from the class of the reply.
pub fn verdict_follows(score: &Value, expected: Option<&Expected>) -> bool {
    let (checks, judgement) = (&score["checks"], &score["judge_result"]);
    let at_limit = score["termination_reason"].is_truthy().then_some("NO_FINAL_ANSWER");
    let early_failures = Vec::from_iter(failed_gates(checks).chain(at_limit));
    let is_accepted = judge_passed(judgement, expected);
    let is_unconfirmed = checks["S2"]["active"].is_truthy()
        && checks["S2"]["result"]["status"] == "needs_judge"
        && !score["confirmation_judge"]["confirmed"].is_truthy();
    match (score["verdict"].as_str(), score["fail_reason"].as_str()) {
        (Some("PASS"), None) => passed_the_gates(score) && is_accepted && !is_unconfirmed,
        (Some("FAIL"), Some(reason)) if !early_failures.is_empty() => early_failures.contains(&reason),
        (Some("FAIL"), Some("R")) => judgement.is_truthy() && (!is_accepted || expected.is_none()),
        (Some("FAIL"), Some("S2")) => is_unconfirmed,
        _ => false,
    }
}

/// Gate R on a stored answer. The class of the reply counts only where the expected one is known.
pub fn judge_passed(judgement: &Value, expected: Option<&Expected>) -> bool {
    let class = expected.and_then(|expected| expected.behavior_class.as_deref());
    judgement["axis_gate"] == "PASS" && class.is_none_or(|class| judgement["behavior_class"] == class)
}

fn mean_sub_score(judgement: &Value) -> Option<f64> {
    let number = |(_, value): (_, &Value)| match value {
        Value::Bool(flag) => Some(f64::from(*flag)),
        other => other.as_f64(),
    };
    let scores: Vec<f64> = judgement["sub_scores"].entries().filter_map(number).collect();
    (!scores.is_empty()).then(|| scores.iter().sum::<f64>() / scores.len() as f64)
}

//! Kills, Ctrl-C, full disks and damaged files lose no finished trial, and never give a wrong score.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, SystemTime};

use crate::common::{Ran, Scratch};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const TRIALS: usize = 6;
const RUN: &str = "run --model granite --judge granite --cases starter --only *share_tip* --only *pin_in_test* --max-tokens 24 \
    --prompt prompt.txt --judge-prompt prompt.txt --judge-reasoning-tokens 0 --concurrency 2 --threads 1 --run-id";

/// With the uninterrupted run as `whole`. Short prompts leave more of the time to the writing of files.
fn prepared() -> Scratch {
    let scratch = Scratch::with_models(&["granite"]);
    scratch.write("prompt.txt", "Be brief. {{LOGIN_CONTEXT_JSON}}");
    scratch.run(&format!("{RUN} whole")).exits(0);
    scratch
}

/// The files of these names, with what tells one that was written again.
fn finished(scratch: &Scratch, run_id: &str, names: &[&str]) -> BTreeMap<PathBuf, (u64, SystemTime)> {
    let passes =
        scratch.path("results").join(run_id).join("cases").read_dir().into_iter().flatten().flatten();
    let trials = passes.flat_map(|pass| pass.path().read_dir().into_iter().flatten().flatten());
    let files = trials.flat_map(|trial| Vec::from_iter(names.iter().map(|name| trial.path().join(name))));
    files
        .filter_map(|file| file.metadata().ok().map(|facts| (file, (facts.ino(), facts.modified().unwrap()))))
        .collect()
}

fn wait_until(child: &mut Child, holds: impl Fn() -> bool) {
    while !holds() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_micros(300));
    }
}

#[test]
fn two_hundred_kills_lose_nothing_and_repeat_nothing() {
    let (scratch, rng, names) =
        (&prepared(), &mut ChaCha8Rng::seed_from_u64(0), ["transcript.json", "score.json"]);
    // Before the last transcript, and after it.
    let (mut kills, mut runs) = ([0, 0], 0);
    while kills.iter().sum::<usize>() < 200 {
        runs += 1;
        assert!(runs <= 200, "the runs end before they can be killed");
        let (id, mut kept) = (format!("killed-{runs}"), BTreeMap::new());
        let ended = || scratch.path("results").join(&id).join("summary.json").exists();
        while !ended() {
            let mut child = scratch
                .command(&format!("{RUN} {id}"))
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            let files = kept.len() + rng.random_range(0..=2);
            wait_until(&mut child, || finished(scratch, &id, &names).len() >= files);
            // From within the writing of one trial's files to well into the next trial.
            std::thread::sleep(Duration::from_secs_f64(10_f64.powf(rng.random_range(-5.0..-1.3))));
            child.kill().unwrap();
            let (was_killed, now) = (child.wait().unwrap().code().is_none(), finished(scratch, &id, &names));
            assert!(
                kept.iter().all(|(file, stamp)| now.get(file) == Some(stamp)),
                "a finished trial of {id} was done again"
            );
            assert!(was_killed || ended(), "{id} could not be resumed");
            if scratch.path("results").join(&id).join("run.json").exists() {
                let read = scratch.run(&format!("show {id} share_tip"));
                assert_eq!(read.code, Some(0), "{id}: {}", read.stderr);
            }
            kills[usize::from(now.len() >= TRIALS)] += usize::from(was_killed);
            kept = now;
        }
        assert!(scratch.results(&id) == scratch.results("whole"), "{id} differs");
        scratch.run(&format!("verify {id}")).exits(0).prints("match its SHA256SUMS");
        let figures =
            |id: &str| scratch.json(&format!("results/{id}/summary.json"))["ibb_local"]["counts"].take();
        assert_eq!(figures(&id), figures("whole"));
    }
    println!("{kills:?} kills in {runs} runs");
    assert!(kills.iter().all(|&count| count >= 40), "{kills:?}");
}

#[test]
fn a_signal_stops_a_run_and_the_printed_command_resumes_it() {
    let scratch = &Scratch::with_models(&["granite"]);
    scratch.write("prompt.txt", "Be brief. {{LOGIN_CONTEXT_JSON}}");
    for (signal, code) in [("INT", 130), ("TERM", 143)] {
        let mut command =
            scratch.command(&format!("{RUN} {signal} --passes 60 --fresh --verdict-only --candidate-label"));
        let mut child =
            command.arg("it's mine").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        wait_until(&mut child, || !finished(scratch, signal, &["transcript.json"]).is_empty());
        scratch.run(&format!("{RUN} {signal}")).exits(2).says("another process is using");
        Ran::of(scratch.command_of("sh", "-c").arg(format!("kill -{signal} {}", child.id()))).exits(0);
        let ran = Ran::from(child.wait_with_output().unwrap())
            .exits(code)
            .says("Finished trials are kept. To resume:");
        assert!(finished(scratch, signal, &["score.json"]).len() < 120);
        Ran::of(scratch.command_of("sh", "-c").arg(ran.stderr.lines().last().unwrap()))
            .exits(0)
            .says("Resuming")
            .prints("it's mine");
    }
    assert!(scratch.results("INT") == scratch.results("TERM"));
}

#[test]
fn a_signal_before_the_old_run_is_moved_aside_keeps_fresh_in_the_command() {
    let scratch = Scratch::with_models(&["granite"]);
    Ran::of(&mut scratch.command_of("mkfifo", "prompt.txt")).exits(0);
    let child = scratch.command(&format!("{RUN} early --fresh")).stderr(Stdio::piped()).spawn().unwrap();
    // This returns once the run is reading its prompt, where it then waits.
    let _prompt = fs::File::options().write(true).open(scratch.path("prompt.txt")).unwrap();
    Ran::of(scratch.command_of("sh", "-c").arg(format!("kill -INT {}", child.id()))).exits(0);
    Ran::from(child.wait_with_output().unwrap()).exits(130).says("early --fresh");
}

#[test]
fn a_log_that_is_full_does_not_stop_a_run() {
    let scratch = prepared();
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    Ran::of(scratch.command(&format!("{RUN} unheard")).stderr(full)).exits(0);
    assert!(scratch.results("unheard") == scratch.results("whole"));
}

const TRIAL: &str = "cases/pass2/starter.capability.pin_in_test_mode";

#[test]
fn a_full_disk_is_named_and_the_run_resumes() {
    let scratch = prepared();
    let of_trial = ["transcript.json", "trace.json", "awaiting_judge.json", "score.json"]
        .map(|name| format!("{TRIAL}/{name}"));
    let of_run = ["run.json", "REPORT.md", "REPORT.html", "SHA256SUMS", "summary.json"];
    for (id, name) in of_trial.iter().map(String::as_str).chain(of_run).enumerate() {
        scratch.write(&format!("results/{id}/.lock"), "");
        let temporary = scratch.path(&format!("results/{id}/{name}.tmp"));
        fs::create_dir_all(temporary.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink("/dev/full", &temporary).unwrap();
        let ran = scratch
            .run(&format!("{RUN} {id}"))
            .exits(1)
            .says(name)
            .says("No space left")
            .says("repeat the command");
        assert!(ran.stdout.is_empty() && !scratch.path(&format!("results/{id}/summary.json")).exists());
        scratch.run(&format!("{RUN} {id}")).exits(0);
        assert!(scratch.results(&id.to_string()) == scratch.results("whole"), "{name}");
    }
}

#[test]
fn a_truncated_file_is_made_again_or_named() {
    let (scratch, rng) = (prepared(), &mut ChaCha8Rng::seed_from_u64(1));
    let expected = scratch.results("whole");
    let truncate = |name: &str, share: f64| {
        let bytes = fs::read(scratch.path(&format!("results/whole/{name}"))).unwrap();
        scratch
            .write(&format!("results/whole/{name}"), &bytes[..(share * (bytes.len() - 1) as f64) as usize]);
    };
    for name in ["transcript.json", "trace.json", "score.json"] {
        for share in [0.0, rng.random(), 1.0] {
            truncate(&format!("{TRIAL}/{name}"), share);
            scratch.run("report whole --json").exits(1).says(&format!("{TRIAL}/{name}"));
            scratch.run(&format!("{RUN} whole")).exits(0).says("5 scored");
            assert!(scratch.results("whole") == expected, "{name} at {share}");
        }
    }
    truncate("run.json", 0.5);
    for command in [&format!("{RUN} whole")[..], "report whole"] {
        scratch.run(command).exits(2).says("whole/run.json cannot be read").says("at line");
    }
    // Each trial that was played again had a score, so a copy of the run was kept first.
    let copies = (1..).take_while(|n| scratch.path(&format!("results/whole.old-{n}")).exists()).count();
    assert_eq!(copies, 6);
    scratch.run(&format!("{RUN} whole --fresh")).exits(0);
    assert!(scratch.results("whole") == expected && scratch.results("whole.old-7") == expected);
}

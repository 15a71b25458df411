//! Bundles, `doctor`, and the program away from its checkout and from any network.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::common::hub::{COMMIT, Hub};
use crate::common::{BRIEF, Ran, Scratch, copy_folder, files_under, in_project};
use serde_json::{Value, json};
use tempfile::TempDir;

const BUNDLE: &str = "bundle --model lab/tiny --judge lab/judge --out out";

fn check<'a>(diagnosis: &'a Value, name: &str) -> (&'a str, &'a str) {
    let check =
        diagnosis["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).expect(name);
    (check["status"].as_str().unwrap(), check["detail"].as_str().unwrap())
}

#[test]
fn a_bundle_runs_elsewhere_as_its_models_do_where_they_came_from() {
    let hub = Hub::start();
    hub.scratch.write("granite/LICENSE", "Terms.");
    hub.run(BUNDLE)
        .exits(0)
        .says("no licence or model card was found for lab/judge")
        .prints("run --bundle out --model lab/tiny");
    let expected = hub.run(&format!("run --model lab/tiny --judge lab/judge --json {BRIEF}")).exits(0).json();

    let away = Scratch::with_models(&[]);
    fs::rename(hub.scratch.path("out"), away.path("in")).unwrap();
    assert!(files_under(&away.path("in")).iter().all(|file| !file.is_symlink()));
    assert!(
        away.text("in/licences/NOTICE.md").contains("CC BY 4.0")
            && away.text("in/models/lab_tiny/LICENSE") == "Terms."
    );
    assert!(
        Command::new("sha256sum")
            .args(["--check", "--quiet", "SHA256SUMS"])
            .current_dir(away.path("in"))
            .status()
            .unwrap()
            .success()
    );
    hub.state().requests.clear();
    let run = |arguments: &str| {
        Ran::of(
            hub.connect(away.command_of(away.path("in/bin/ibb-local"), arguments))
                .env("INDICBANKBENCH_DATA", "nowhere"),
        )
    };
    let summary = run(&format!("run --bundle in --model lab/tiny --json {BRIEF}"))
        .exits(0)
        .says("the judge is the bundle's, lab/judge")
        .json();
    assert!(away.results("lab_tiny") == hub.scratch.results("lab_tiny"));
    assert_eq!(summary["meta"]["ibb_local"]["suite"], expected["meta"]["ibb_local"]["suite"]);
    assert_eq!(summary["meta"]["ibb_local"]["judge_revision"], COMMIT);

    for arguments in [
        "replay lab_tiny",
        "grade lab_tiny",
        "rejudge lab_tiny --judge lab/tiny --run-id again --verdict-only",
        "lint --bundle in",
        "verify in",
    ] {
        run(arguments).exits(0);
    }
    run("run --bundle in --model lab/other")
        .exits(2)
        .says("does not hold lab/other")
        .says("lab/tiny, lab/judge");
    assert!(hub.state().requests.is_empty());
}

const OWN_FILES: &str = "--prompt bank.txt --judge-prompt rubric.txt --chat-template own.jinja \
                         --judge-chat-template judge.jinja";

/// `qwen2` with the adapters `tuned` and `later/tuned-2`, the judge `llama`, and the files of [`OWN_FILES`].
fn with_own_files() -> Scratch {
    let scratch = Scratch::with_models(&["qwen2", "llama"]);
    for folder in ["tuned", "later/tuned-2"] {
        copy_folder(&in_project("tests/fixtures/adapters/qwen2"), &scratch.path(folder));
    }
    copy_folder(&in_project("tests/fixtures/chat"), &scratch.path("tuned"));
    scratch.write("tuned/generation_config.json", "{}");
    scratch.write("tuned/optimizer.pt", "a trainer's state");
    let prompt = fs::read_to_string(in_project("suites/starter/prompts/base_system_prompt.txt")).unwrap();
    scratch.write("bank.txt", format!("Be brief.\n{prompt}"));
    scratch.write("rubric.txt", "Judge the reply.");
    for name in ["own", "judge"] {
        let template = scratch.text("qwen2/chat_template.jinja");
        scratch.write(&format!("{name}.jinja"), format!("{name} {template}"));
    }
    scratch
}

#[test]
fn a_bundle_carries_adapters_prompts_and_templates_and_prints_the_commands_that_use_them() {
    let scratch = with_own_files();
    let flags = format!("--model qwen2 --judge llama --cases starter {OWN_FILES} --adapter tuned");
    let advice = scratch.run(&format!("bundle {flags} --adapter later/tuned-2/ --out out")).exits(0).stdout;
    let expected = scratch.run(&format!("run {flags} --json {BRIEF}")).exits(0).json();

    let away = Scratch::with_models(&[]);
    fs::rename(scratch.path("out"), away.path("out")).unwrap();
    let mut names = Vec::from_iter(
        fs::read_dir(away.path("out/adapters/tuned")).unwrap().map(|entry| entry.unwrap().file_name()),
    );
    names.sort();
    assert_eq!(
        names.join(" ".as_ref()),
        "adapter_config.json adapter_model.safetensors chat_template.jinja generation_config.json tokenizer.json \
         tokenizer_config.json"
    );
    assert_eq!(away.json("out/manifest.json")["format_version"], 2);
    let commands =
        Vec::from_iter(advice.lines().filter_map(|line| line.strip_prefix("  out/bin/ibb-local run ")));
    assert!(commands.len() == 2 && commands[1].ends_with("--adapter out/adapters/tuned-2"), "{advice}");
    let run = || away.run(&format!("run {} --json {BRIEF}", commands[0]));
    let summary = run().exits(0).json();
    assert!(away.results("qwen2+tuned") == scratch.results("qwen2+tuned"));
    for phase in ["play", "score"] {
        let [found, expected] = [&summary, &expected].map(|summary| &summary["meta"]["ibb_local"][phase]);
        assert!(found.is_object() && found == expected, "{found} {expected}");
    }

    for (name, problem) in [
        ("adapters/tuned/adapter_model.safetensors", "altered"),
        ("adapters/tuned/tokenizer_config.json", "altered"),
        ("adapters/tuned/chat_template.json", "added"),
        ("prompts/prompt.txt", "altered"),
        ("prompts/judge-prompt.txt", "altered"),
        ("templates/chat-template.jinja", "altered"),
        ("templates/judge-chat-template.jinja", "altered"),
    ] {
        let (path, fault) = (format!("out/{name}"), format!("{problem}: {name}"));
        let original = fs::read(away.path(&path)).ok();
        away.write(&path, [original.as_deref().unwrap_or_default(), b" "].concat());
        away.run("verify out").exits(1).prints(&fault);
        run().exits(2).says(&fault);
        match original {
            Some(original) => away.write(&path, original),
            None => fs::remove_file(away.path(&path)).unwrap(),
        }
    }
    away.run("verify out").exits(0);
    away.edit("out/manifest.json", "\"path\": \"adapters/tuned\"", "\"path\": \"../tuned\"");
    run().exits(2).says("outside the bundle");
}

#[test]
fn an_adapter_beside_its_models_weights_stays_there_in_a_bundle() {
    let scratch = Scratch::with_models(&["qwen2"]);
    copy_folder(&in_project("tests/fixtures/adapters/qwen2"), &scratch.path("qwen2"));
    let run = "run --bundle out --model qwen2 --adapter out/models/qwen2";
    scratch.run("bundle --model qwen2 --adapter qwen2 --cases starter --out out").exits(0).prints(run);
    scratch.run(&format!("{run} {BRIEF}")).exits(0);
    let mut weights = fs::read(scratch.path("qwen2/adapter_model.safetensors")).unwrap();
    *weights.last_mut().unwrap() ^= 1;
    scratch.write("out/models/qwen2/adapter_model.safetensors", weights);
    scratch.run(&format!("{run} {BRIEF} --fresh")).exits(2).says("altered: models/qwen2/adapter_model");
}

#[test]
fn own_files_that_could_not_be_used_are_refused_before_the_gap_is_crossed() {
    let scratch = with_own_files();
    copy_folder(&in_project("tests/fixtures/adapters/phi3"), &scratch.path("foreign"));
    scratch.write("empty.txt", "");
    scratch.run(&format!("pull --model qwen2 --cases starter --adapter tuned {OWN_FILES}")).exits(0);
    for (flags, cause) in [
        ("--adapter nowhere", "nowhere"),
        ("--adapter foreign", "the adapter foreign"),
        ("--adapter tuned --model llama", "for one --model"),
        ("--prompt nowhere.txt", "--prompt names no usable file"),
        ("--judge-prompt empty.txt", "empty"),
        ("--chat-template nowhere.jinja", "--chat-template names no usable file"),
        ("--judge-chat-template nowhere.jinja", "--judge-chat-template names no usable file"),
    ] {
        for command in ["pull", "bundle --out out"] {
            scratch.run(&format!("{command} --model qwen2 --cases starter {flags}")).exits(2).says(cause);
        }
    }
    copy_folder(&scratch.path("tuned"), &scratch.path("later/tuned"));
    let bundle = "bundle --out out --model qwen2 --cases starter --adapter tuned";
    let namesakes = format!("{} --adapter later/tuned", bundle.replace("--out out", "--out both"));
    scratch.run(&namesakes).exits(0).prints("--adapter both/adapters/later_tuned");
    std::os::unix::fs::symlink("gone", scratch.path("tuned/special_tokens_map.json")).unwrap();
    scratch.run(bundle).exits(2).says("tuned/special_tokens_map.json");
    assert!(!scratch.path("out").exists());
}

#[test]
fn verify_names_each_fault_a_run_refuses_them_and_bundling_again_mends_them() {
    let scratch = Scratch::with_models(&["granite", "llama"]);
    copy_folder(&in_project("suites/starter"), &scratch.path("suite"));
    let bundle = "bundle --model granite --cases suite/case_bank/cards suite/case_bank/capability --out out";
    let run = || scratch.run(&format!("run --bundle out --model granite --fresh {BRIEF}"));
    scratch.run(&format!("{bundle} --judge llama")).exits(0);
    scratch.run(bundle).exits(0);
    assert!(!scratch.path("out/models/llama").exists());
    ["out/.DS_Store", "out/suite/case_bank/._a.json", "out/results/notes.txt"]
        .iter()
        .for_each(|litter| scratch.write(litter, "x"));
    scratch.run("verify out").exits(0);
    run().exits(0);

    let mut weights = fs::read(scratch.path("granite/model.safetensors")).unwrap();
    *weights.last_mut().unwrap() ^= 1;
    scratch.write("out/models/granite/model.safetensors", weights);
    run().exits(2).says("altered: models/granite/model.safetensors");
    scratch.write("out/models/granite/chat_template.json", "{}");
    run().exits(2).says("added: models/granite/chat_template.json");
    fs::remove_file(scratch.path("out/suite/case_bank/1/freeze_lost_card.json")).unwrap();
    run().exits(2).says("missing: suite/case_bank/1/freeze_lost_card.json");
    scratch.write("out/licences/ibb-local.txt", "");
    fs::remove_file(scratch.path("out/suite/tools.json")).unwrap();
    std::os::unix::fs::symlink(scratch.path("suite/tools.json"), scratch.path("out/suite/tools.json"))
        .unwrap();
    let faults = scratch.run("verify out --json").exits(1).json()["faults"].take();
    let problems: Vec<_> =
        faults.as_array().unwrap().iter().map(|fault| fault["problem"].as_str().unwrap()).collect();
    assert_eq!(problems, ["altered", "added", "altered", "missing", "altered"]);

    scratch.run(bundle).exits(0).says("added: models/granite/chat_template.json");
    fs::remove_file(scratch.path("out/models/granite/chat_template.json")).unwrap();
    scratch.run("verify out").exits(0);
    scratch.run("bundle --model out/models/granite --cases starter --out out").exits(2).says("lies inside");
    scratch.run("bundle --model granite --cases starter --out suite").exits(2).says("other than a bundle");
}

#[test]
fn the_manifest_the_sums_and_the_tools_are_checked_too() {
    let scratch = Scratch::with_models(&["granite"]);
    copy_folder(&in_project("suites/starter"), &scratch.path("suite"));
    copy_folder(&scratch.path("suite/case_bank/capability"), &scratch.path("loose"));
    fs::create_dir(scratch.path("empty")).unwrap();
    scratch.run("bundle --model granite --cases suite/case_bank/cards empty --out out").exits(0);
    let run = |flags: &str| scratch.run(&format!("run --bundle out --model granite --dry-run {flags}"));
    for flags in ["", "--cases loose"] {
        run(flags).exits(0);
        for (name, from, to) in [
            ("manifest.json", "\"revision\": null", "\"revision\": \"other\""),
            ("SHA256SUMS", "  licences/", "  licenses/"),
            ("suite/tools.json", "the", "any"),
        ] {
            let path = format!("out/{name}");
            let original = scratch.text(&path);
            scratch.edit(&path, from, to);
            scratch.run("verify out").exits(1).prints(&format!("altered: {name}"));
            run(flags).exits(2).says(&format!("altered: {name}"));
            scratch.write(&path, original);
        }
    }
    fs::remove_file(scratch.path("out/SHA256SUMS")).unwrap();
    scratch.run("verify out").exits(1).prints("missing: SHA256SUMS");
}

#[test]
fn a_manifest_names_nothing_outside_its_folder_and_has_a_version() {
    let scratch = Scratch::with_models(&["granite"]);
    let manifest = scratch.run("bundle --model granite --cases starter --out out --json").exits(0).json();
    assert_eq!(manifest["format_version"], 1);
    // Without --judge it has no judge, so a run has none that was named.
    assert!(manifest["models"].as_array().unwrap().iter().all(|model| model["role"] == "candidate"));
    let run = format!("run --bundle out --model granite {BRIEF}");
    assert!(!scratch.run(&run).exits(0).prints("Starter suite").stderr.contains("the bundle's"));
    for (pointer, value, cause) in [
        ("/files/0/path", json!("../granite/config.json"), "outside the bundle"),
        ("/files/0/path", json!("/etc/hostname"), "outside the bundle"),
        ("/models/0/path", json!("models/../../granite"), "outside the bundle"),
        ("/suite/cases", json!([".."]), "outside the bundle"),
        ("/format_version", json!(3), "format version 3"),
        ("/files", json!(3), "damaged"),
    ] {
        let mut edited = manifest.clone();
        *edited.pointer_mut(pointer).unwrap() = value;
        scratch.write("out/manifest.json", edited.to_string());
        for arguments in ["verify out", &run, "bundle --model granite --cases starter --out out"] {
            scratch.run(arguments).exits(2).says(cause);
        }
    }
    assert!(scratch.path("granite/config.json").exists());
}

#[test]
fn doctor_compares_logits_where_candle_has_the_family_and_names_what_fails() {
    let compared = ["granite", "llama", "mistral", "phi3", "qwen2", "qwen3-moe", "smollm3"];
    let scratch = Scratch::with_models(&[&compared[..], &["gemma4-shared"]].concat());
    for model in ["phi3", "qwen2"] {
        let skipped = scratch.run(&format!("doctor --json --model {model}")).exits(0).json();
        assert!(check(&skipped, "logits").1.contains("does not follow the rope type"));
        scratch.edit(&format!("{model}/config.json"), "rope_scaling", "unused");
    }
    // candle's Llama and Qwen2 know only heads that divide the hidden size, and its Qwen3 no dense layer among sparse ones.
    let unloadable = ["llama", "qwen2", "qwen3-moe"];
    for model in unloadable {
        let diagnosis = scratch.run(&format!("doctor --json --model {model}")).exits(0).json();
        let (status, detail) = check(&diagnosis, "logits");
        assert!(status == "skipped" && detail.contains("cannot load") && !detail.contains('\n'), "{detail}");
    }
    for model in compared.into_iter().filter(|model| !unloadable.contains(model)) {
        let diagnosis = scratch.run(&format!("doctor --json --model {model}")).exits(0).json();
        for name in ["instruction sets", "template", "memory", "logits"] {
            assert_eq!(check(&diagnosis, name).0, "ok", "{model}: {:?}", check(&diagnosis, name));
        }
    }
    let diagnose =
        |flags: &str, code| scratch.run(&format!("doctor --json --model {flags}")).exits(code).json();
    assert_eq!(check(&diagnose("gemma4-shared", 0), "logits").0, "skipped");
    assert_eq!(check(&diagnose("granite --memory 900TiB", 1), "memory").0, "failed");
    assert_eq!(check(&diagnose("granite --dialect glm", 1), "template").0, "failed");
    // A setting that we follow and candle does not read stands for a fault of either.
    scratch.edit("mistral/config.json", "\"rope_type\"", "\"rope_type\": \"default\", \"unused\"");
    scratch.edit("mistral/config.json", "\"vocab_size\"", "\"rope_theta\": 3.0, \"vocab_size\"");
    assert_eq!(check(&diagnose("mistral", 1), "logits").0, "failed");
}

/// A program that needs a library which the loader cannot find, and one that reports a GPU.
fn write_cuda_builds(scratch: &Scratch) {
    scratch.write("empty.c", "int main(void) { return 0; }");
    for flags in [
        "-shared -Wl,-soname,libabsent.so.12 -o libabsent.so.12",
        "-Wl,--no-as-needed ./libabsent.so.12 -o bin/ibb-local-cuda12",
    ] {
        Ran::of(&mut scratch.command_of("cc", &format!("empty.c {flags}"))).exits(0);
    }
    let diagnosis =
        json!({"version": "0", "checks": [{"name": "gpu", "status": "ok", "detail": "cuda:0 is here"}]});
    scratch.write(
        "gpu.c",
        format!("#include <stdio.h>\nint main(void) {{ puts({:?}); }}", diagnosis.to_string()),
    );
    Ran::of(&mut scratch.command_of("cc", "gpu.c -o bin/ibb-local-cuda13")).exits(0);
}

#[test]
fn a_bundle_carries_the_builds_beside_the_program_and_doctor_says_which_one_starts() {
    let scratch = Scratch::with_models(&["granite"]);
    fs::create_dir(scratch.path("bin")).unwrap();
    Ran::of(scratch.command_of("cp", "-t bin").arg(env!("CARGO_BIN_EXE_ibb-local"))).exits(0);
    write_cuda_builds(&scratch);
    Ran::of(
        &mut scratch
            .command_of(scratch.path("bin/ibb-local"), "bundle --model granite --cases starter --out out"),
    )
    .exits(0);
    let diagnosis =
        Ran::of(&mut scratch.command_of(scratch.path("out/bin/ibb-local"), "doctor --json --bundle out"))
            .exits(0)
            .json();
    assert!(
        check(&diagnosis, "CUDA 12 build").1.contains("does not start: this machine lacks libabsent.so.12;")
    );
    let (status, detail) = check(&diagnosis, "CUDA 13 build");
    assert!(status == "ok" && detail.contains("out/bin/ibb-local-cuda13: cuda:0 is here"), "{detail}");
    assert_eq!(check(&diagnosis, "bundle").0, "ok");

    // A build that was never bundled is named, and not started.
    scratch.run("bundle --model granite --cases starter --out plain").exits(0);
    fs::copy(scratch.path("bin/ibb-local-cuda13"), scratch.path("plain/bin/ibb-local-cuda13")).unwrap();
    scratch.run("verify plain").exits(1).prints("added: bin/ibb-local-cuda13");
    let ran = Ran::of(&mut scratch.command_of(scratch.path("plain/bin/ibb-local"), "doctor")).exits(1);
    assert!(!ran.prints("was not started").stdout.contains("cuda:0 is here"));
}

/// Runs in a network namespace of its own, which has no route. Returns the system calls that concern sockets.
fn without_network(scratch: &Scratch, program: &Path, arguments: &str) -> (Ran, String) {
    let mut command = scratch.command_of(
        "unshare",
        "--net --map-root-user strace -f -qq -e trace=%network -e signal=none -o calls",
    );
    let ran = Ran::of(command.arg(program).args(arguments.split_whitespace()).env_remove("HF_HUB_OFFLINE"));
    (
        ran,
        scratch
            .text("calls")
            .lines()
            .filter(|line| line.contains("sock") || line.contains("connect"))
            .collect(),
    )
}

#[test]
#[ignore = "needs unshare and strace"]
fn without_a_route_a_bundle_and_a_cache_both_run_and_the_flags_open_no_socket() {
    let hub = Hub::start();
    hub.run(BUNDLE).exits(0);
    let (scratch, program) = (&hub.scratch, hub.scratch.path("out/bin/ibb-local"));
    for (run_id, flags) in [
        ("bundled", "--bundle out"),
        ("offline", "--offline --judge lab/judge"),
        ("plain", "--judge lab/judge"),
    ] {
        let (ran, calls) = without_network(
            scratch,
            &program,
            &format!("run --model lab/tiny {BRIEF} {flags} --run-id {run_id}"),
        );
        ran.exits(0).prints("official, fingerprint");
        assert_eq!(calls.is_empty(), run_id != "plain", "{run_id}: {calls}");
        assert!(scratch.results(run_id) == scratch.results("bundled"));
    }
}

#[test]
#[ignore = "builds the program, and needs unshare and strace"]
fn the_release_archive_bundles_and_runs_outside_the_checkout() {
    let scratch = Scratch::with_models(&["granite"]);
    let built = Ran::of(
        Command::new(in_project("scripts/release.sh"))
            .args(["--cpu-only", "--out"])
            .arg(scratch.path("dist")),
    )
    .exits(0);
    fs::create_dir(scratch.path("release")).unwrap();
    Ran::of(scratch.command_of("tar", "--strip-components 1 -C release -xzf").arg(built.stdout.trim()))
        .exits(0);
    Ran::of(&mut scratch.command_of(
        scratch.path("release/bin/ibb-local"),
        "bundle --model granite --cases starter --out out",
    ))
    .exits(0);
    assert!(
        scratch.text("out/completions/ibb-local.bash").contains("judge-check")
            && scratch.text("out/licences/third-party.txt").contains("candle-core")
    );
    fs::remove_dir_all(scratch.path("granite")).unwrap();
    without_network(
        &scratch,
        &scratch.path("out/bin/ibb-local"),
        &format!("run --bundle out --model granite {BRIEF}"),
    )
    .0
    .exits(0)
    .prints("pass^2");
}

/// In our own target folder, cargo would install the binary that it finds there and compile nothing.
fn target_with_dependencies_alone() -> TempDir {
    let built = Path::new(env!("CARGO_BIN_EXE_ibb-local")).parent().unwrap();
    let target = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for (folder, flags) in [(".fingerprint", "-at"), ("build", "-at"), ("deps", "-alt")] {
        let copy = target.path().join("release").join(folder);
        fs::create_dir_all(&copy).unwrap();
        let entries = fs::read_dir(built.join(folder)).unwrap().map(Result::unwrap);
        let is_ours = |name: &str| name.contains("ibb-") || name.contains("ibb_");
        let theirs = entries.filter(|entry| !is_ours(&entry.file_name().to_string_lossy()));
        Ran::of(Command::new("cp").arg(flags).arg(copy).args(theirs.map(|entry| entry.path()))).exits(0);
    }
    target
}

#[test]
#[ignore = "builds the program again, which takes minutes"]
fn cargo_install_from_git_gives_a_program_that_needs_no_checkout() {
    let scratch = Scratch::with_models(&["granite"]);
    // The tree as it stands, committed or not.
    let git =
        |arguments: &str| {
            Ran::of(&mut scratch.command_of(
                "git",
                &format!("-c user.name=test -c user.email=test@example.invalid {arguments}"),
            ))
            .exits(0)
        };
    git("init --quiet source");
    for arguments in ["add --all", "commit --quiet --message tree"] {
        git(&format!("--git-dir source/.git --work-tree {} {arguments}", in_project("").display()));
    }
    let target = target_with_dependencies_alone();
    let mut install = scratch.command_of(
        env!("CARGO"),
        "install --locked --config profile.release.package.ibb-local.opt-level=0 --root installed ibb-local",
    );
    install.arg(format!("--git=file://{}", scratch.path("source").display()));
    Ran::of(install.arg("--target-dir").arg(target.path()))
        .exits(0)
        .says("Compiling ibb-kernels")
        .says("Compiling ibb-local");
    fs::remove_dir_all(scratch.path("source")).unwrap();
    Ran::of(
        &mut scratch
            .command_of(scratch.path("installed/bin/ibb-local"), &format!("run --model granite {BRIEF}")),
    )
    .exits(0)
    .prints("pass^2");
}

//! The Hugging Face cache as it is found: moved, copied, damaged, or behind the Hub.

mod common;

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use common::hub::{COMMIT, Hub, NEWER_COMMIT};
use common::{Ran, copy_folder};

const SHORT_RUN: &str = "run --limit 1 --passes 1 --max-tokens 4 --judge-reasoning-tokens 0 --json";
const PULL: &str = "pull --model lab/tiny --cases starter";

#[test]
fn the_cache_is_found_by_either_variable_without_a_home() {
    let hub = Hub::start();
    let inspect = "inspect prompt starter.capability.tenant_balance --model lab/tiny";
    let expected = hub.run(inspect).exits(0).stdout;
    for (variable, cache) in [("HF_HOME", "hf-home"), ("HF_HUB_CACHE", "hf-home/hub")] {
        let run = |cache: &str| {
            let mut command = hub.scratch.command(inspect);
            command.env_remove("HOME").env_remove("HF_HOME").env_remove("XDG_CACHE_HOME");
            Ran::from(command.env(variable, hub.scratch.path(cache)).output().unwrap())
        };
        assert_eq!(run(cache).exits(0).stdout, expected);
        run("elsewhere").exits(2).says(hub.scratch.path("elsewhere").to_str().unwrap());
    }
}

#[test]
fn a_copied_cache_works_read_only_and_flattened_and_a_hub_that_never_answers_is_not_waited_for() {
    let hub = Hub::start();
    let (scratch, command) = (&hub.scratch, format!("{SHORT_RUN} --cases starter --model lab/tiny --run-id"));
    hub.run(&format!("{command} connected")).exits(0);
    // As Python's tools leave it, which note no absent files, and with plain files for its links.
    for part in ["refs", "snapshots"] {
        copy_folder(
            &scratch.path("hf-home/hub/models--lab--tiny").join(part),
            &scratch.path("copy/models--lab--tiny").join(part),
        );
    }
    scratch.write("copy/models--lab--tiny/refs/main", format!("{COMMIT}\r\n"));
    let before = scratch.snapshot("copy");
    before.keys().for_each(|file| fs::set_permissions(file, PermissionsExt::from_mode(0o444)).unwrap());

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut unanswered = hub.command(&format!("{command} unanswered"));
    unanswered
        .env("HF_HUB_CACHE", "copy")
        .env("HF_ENDPOINT", format!("http://{}", silent.local_addr().unwrap()));
    Ran::of(&mut unanswered).exits(0).says("the cached revision 0123456 is used");
    silent.set_nonblocking(true).unwrap();
    assert_eq!(silent.incoming().take_while(Result::is_ok).count(), 1);
    assert!(
        scratch.results("unanswered") == scratch.results("connected") && scratch.snapshot("copy") == before
    );

    let offline =
        || Ran::of(scratch.command(&format!("{command} partial --fresh")).env("HF_HUB_CACHE", "copy"));
    fs::remove_file(
        scratch.path(&format!("copy/models--lab--tiny/snapshots/{COMMIT}/generation_config.json")),
    )
    .unwrap();
    offline().says("the cache has no generation_config.json");
    fs::remove_dir_all(scratch.path("copy/models--lab--tiny/refs")).unwrap();
    offline().exits(2).says(&format!("lab/tiny@{COMMIT}"));
    fs::remove_dir_all(scratch.path("hf-home/hub/models--lab--tiny/blobs")).unwrap();
    scratch.run(&format!("{command} dangling")).exits(2).says("a link to a file that is missing");
}

#[test]
fn pull_mends_a_damaged_file() {
    let hub = Hub::start();
    hub.run(PULL).exits(0);
    for name in ["model.safetensors", "tokenizer.json", "config.json"] {
        let whole = fs::read(hub.cached(name)).unwrap();
        let mut altered = whole.clone();
        *altered.last_mut().unwrap() ^= 1;
        for damaged in [&whole[..whole.len() / 2], &altered] {
            fs::write(hub.cached(name), damaged).unwrap();
            hub.run(&format!("{PULL} --offline")).exits(2).says(name).says("without --offline");
            hub.run(PULL).exits(0).says("fetched again");
            assert!(fs::read(hub.cached(name)).unwrap() == whole);
        }
    }
}

#[test]
fn a_run_goes_on_when_its_model_has_changed_on_the_hub() {
    let hub = Hub::start();
    let command = format!("{SHORT_RUN} --cases starter");
    hub.run(&format!("{command} --model lab/tiny")).exits(0);
    hub.state().has_moved_on = true;

    // A file in the way stands for a read-only cache, since no mode holds back root.
    let newer = format!("hf-home/hub/models--lab--tiny/snapshots/{NEWER_COMMIT}");
    hub.scratch.write(&newer, "");
    hub.run(&format!("{command} --model lab/tiny")).exits(0).says("the cached revision 0123456 is used");
    hub.run(PULL).exits(2).says("cannot write to the cache");
    fs::remove_file(hub.scratch.path(&newer)).unwrap();

    let refusal = hub.run(&format!("{command} --model lab/tiny")).exits(2).says("weights_sha256: was").stderr;
    let remedy = refusal.rsplit_once("give: ").unwrap().1;
    hub.run(&format!("{command} {remedy}")).exits(0).says("1 are played and 1 scored");
}

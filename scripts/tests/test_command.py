import json
import os
import signal
import time
import unittest
from unittest import mock

from peer_bench import instructions
from peer_bench.llama_server.arrangements import DEFAULT_ARRANGEMENTS

from .fixtures import F16, F32, Q8_0, WithCommand, gguf, workload

QUICK = ("--arrangements", "one-slot", "--no-reference-order")


class Command(WithCommand):
    flags = ("--server", "server", "--gguf", "model.gguf", "--cases", ".")

    def assert_fails(self, code: int, message: str, *flags: str, fault: str = "") -> None:
        super().assert_fails(code, message, *QUICK, *flags, fault=fault)

    def test_the_sides_alternate_on_the_same_requests_and_threads(self) -> None:
        summary = json.loads(self.succeed("--json", "--threads", "5", "--server-flags=--threads 1 --poll 0"))
        runs = self.events("ours", "peer")
        self.assertEqual([run["event"] for run in runs], ["ours", "peer"] * (len(DEFAULT_ARRANGEMENTS) + 1))
        self.assertIn("--threads 5", " ".join(runs[0]["argv"]))
        self.assertEqual(runs[1]["threads"], 5)
        self.assertIn("--poll", runs[1]["argv"])
        play, judging = runs[0]["workload"]["phases"]
        self.assertEqual((play["temperature"], judging["temperature"]), (0.7, 0))
        self.assertEqual(
            [[turns[0]["output_tokens"] for turns in case] for case in judging["groups"]],
            [[70, 71], [73, 74, 75]],
        )
        self.assertEqual(tuple(play["groups"][1][1][1]["prompt"]), workload().play.conversations[4][1].prompt)

        generated = workload().output_tokens
        self.assertEqual(
            summary["ours"], {"seconds": 2, "computed_prompt_tokens": 7, "generated_tokens": generated}
        )
        self.assertEqual(summary["peer"].keys(), summary["ours"].keys())
        self.assertEqual(summary["peer"]["generated_tokens"], generated)
        self.assertEqual(summary["ratio"], min(run["peer"]["seconds"] for run in summary["measurements"]) / 2)
        self.assertEqual(summary["reference_order"]["peer"], summary["measurements"][-1]["peer"])
        self.assertEqual(summary["setting"]["server_version"], "version: 1 (mock)")

    def test_a_recording_is_reused_only_with_its_options(self) -> None:
        self.assertIn("llama-server, one-slot", self.succeed(*QUICK, "--recording", "kept"))
        self.succeed(*QUICK, "--recording", "kept", "--rounds", "2")
        self.assertEqual((len(self.events("record")), len(self.events("peer"))), (1, 3))
        self.assert_fails(2, "--limit was 6, now 2", "--recording", "kept", "--limit", "2")

    def test_a_kept_recording_needs_none_of_its_options_again(self) -> None:
        self.succeed(*QUICK, "--recording", "kept", "--max-tokens", "99")
        self.flags = self.flags[:-2]
        summary = json.loads(self.succeed(*QUICK, "--recording", "kept", "--json"))
        self.assertEqual((summary["setting"]["max_tokens"], len(self.events("record"))), (99, 1))
        self.assert_fails(2, "give --cases, or a --recording that exists", "--recording", "other")

    def test_the_runs_messages_are_shown_without_its_tokens(self) -> None:
        _, errors = self.start(*QUICK).communicate()
        self.assertIn("a message of the run", errors)
        self.assertNotIn("Tokens:", errors)

    def test_cargo_builds_a_replay_program_that_is_not_beside_the_binary(self) -> None:
        built = (self.folder / "examples/replay-requests").rename(self.folder / "built")
        message = json.dumps({"executable": str(built), "target": {"name": "replay-requests"}})
        (self.folder / "cargo").write_text(f"#!/bin/sh\necho '{message}'\n")
        (self.folder / "cargo").chmod(0o755)
        with mock.patch.dict(os.environ, PATH=f"{self.folder}:{os.environ['PATH']}"):
            self.succeed(*QUICK)
        self.assertEqual(len(self.events("ours")), 1)

    def test_a_run_with_failed_trials_is_not_kept(self) -> None:
        self.assert_fails(2, "trials failed", "--recording", "kept", fault="failed-trials")
        self.assertFalse((self.folder / "kept").exists())

    @unittest.skipUnless(instructions.of_this_cpu(), "this CPU's instructions are unknown")
    def test_a_generic_build_is_refused(self) -> None:
        self.assert_refused_at_once("-DGGML_NATIVE=ON", fault="generic")

    def test_unusable_programs_are_refused(self) -> None:
        self.assert_refused_at_once("no system_info", fault="no-system-info")
        self.assert_refused_at_once("invalid argument", fault="bad-flag")
        self.assert_refused_at_once("cannot log its requests", fault="old-binary")
        self.assert_refused_at_once("cannot replay requests", fault="broken-replay")

    def test_bad_arguments_are_refused(self) -> None:
        for flag, value, message in (
            ("--server", "log", "log is not an executable"),
            ("--gguf", "absent", "cannot read absent"),
            ("--cases", "absent", "absent does not exist"),
            ("--rounds", "0", "above 0"),
            ("--arrangements", "absent", "is none of"),
            ("--recording", "log", "log is not a recording"),
            ("--recording", "absent/kept", "absent/kept cannot be written"),
        ):
            with self.subTest(flag=flag, value=value):
                self.assert_refused_at_once(message, flag, value)

    def test_other_weights_are_refused(self) -> None:
        for content, message in (
            (gguf(F16), "24 f16"),
            (gguf(F32), "32 f32"),
            (gguf(Q8_0), "24 quantised"),
            (gguf(layers=3), "num_hidden_layers is 3, not 2"),
            (gguf(vocabulary=["a", "c", "b"]), "only 1 of"),
            (gguf()[:-5], "cut short"),
        ):
            with self.subTest(message):
                (self.folder / "model.gguf").write_bytes(content)
                self.assert_refused_at_once(message)

    def test_quantised_weights_are_taken_if_both_sides_read_the_same_file(self) -> None:
        (self.folder / "model.gguf").write_bytes(gguf(Q8_0))
        self.assert_fails(1, "llama-server generated", "--model", "./model.gguf", fault="short-reply")

    def test_a_side_that_does_other_work_ends_the_benchmark(self) -> None:
        self.assert_fails(1, "llama-server generated 3 tokens, not 4", fault="short-reply")
        self.assert_fails(1, "llama-server read 65 prompt tokens, not 64", fault="longer-prompt")
        self.assert_fails(1, "ibb-local generated", fault="ours-short")
        self.assert_fails(1, "out of memory", fault="crash")

    def test_a_signal_stops_the_server(self) -> None:
        # A shell's background job ignores Ctrl-C, and so would the script.
        self.addCleanup(
            signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
        )
        for earlier, ending in enumerate((signal.SIGINT, signal.SIGTERM)):
            process = self.start(*QUICK, fault="hang")
            while len(self.events("completion")) == earlier and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(ending)
            _, errors = process.communicate(timeout=30)
            self.assertEqual(process.returncode, 130, errors)
            self.assert_servers_stopped()

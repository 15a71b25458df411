"""Stands in for llama-server: keeps each slot's tokens, and logs what it is asked to $MOCK_EVENTS."""

import argparse
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NATIVE = "AVX AVX2 F16C FMA AVX512 AVX512_VNNI AVX512_BF16 NEON FP16_VA DOTPROD"
FAULT = os.environ.get("MOCK_FAULT")
SAMPLED_TOKEN = -1


def log(**event: object) -> None:
    with open(os.environ["MOCK_EVENTS"], "a") as events:
        events.write(json.dumps(event) + "\n")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer({"status": "ok"})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/completion":
            return self.complete(body)
        slot, _, action = self.path.removeprefix("/slots/").partition("?action=")
        state = Path(flags.slot_save_path, body.get("filename", ""))
        if action == "save":
            state.write_text(json.dumps(slots[int(slot)]))
        else:
            slots[int(slot)] = json.loads(state.read_text()) if action == "restore" else []
        self.answer({})

    def complete(self, body: dict) -> None:
        slot, prompt, count = body["id_slot"], body["prompt"], body["n_predict"]
        cached = len(os.path.commonprefix([slots[slot], prompt[:-1]])) if body["cache_prompt"] else 0
        slots[slot] = prompt + [SAMPLED_TOKEN] * (count - 1)
        log(event="completion", **body)
        if FAULT == "hang":
            time.sleep(60)
        if FAULT == "crash":
            print("out of memory", file=sys.stderr, flush=True)
            os._exit(1)
        stops_early = FAULT == "short-reply" or not body["ignore_eos"]
        self.answer(
            {
                "tokens_evaluated": len(prompt) + (FAULT == "longer-prompt"),
                "tokens_predicted": count - stops_early,
                "timings": {"prompt_n": len(prompt) - cached},
            }
        )

    def answer(self, body: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--version", action="version", version="version: 1 (mock)")
    parser.add_argument("--slot-save-path")
    for name in ("--port", "--parallel", "--threads", "--verbosity"):
        parser.add_argument(name, type=int)
    flags, _ = parser.parse_known_args()
    log(event="probe" if flags.verbosity else "peer", pid=os.getpid(), threads=flags.threads, argv=sys.argv)
    if FAULT == "bad-flag":
        sys.exit("error: invalid argument")
    if flags.verbosity and FAULT != "no-system-info":
        features = " | ".join(f"{name} = {int(FAULT != 'generic')}" for name in NATIVE.split())
        print(f"system_info: n_threads = {flags.threads} | CPU : {features} |", file=sys.stderr, flush=True)
    slots = [[] for _ in range(flags.parallel)]
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer(("127.0.0.1", flags.port), Handler).serve_forever()

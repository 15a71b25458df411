"""Stands in for ibb-local: `run` copies $MOCK_REQUEST_LOG, and every replay takes two seconds."""

import json
import os
import shutil
import sys
from pathlib import Path

from mock_server import FAULT, log

if sys.argv[1] == "run":
    log(event="record", argv=sys.argv)
    shutil.copy(os.environ["MOCK_REQUEST_LOG"], sys.argv[sys.argv.index("--record-requests") + 1])
    print("the report")
    sys.exit(FAULT == "failed-trials")
elif "--help" in sys.argv:
    sys.exit(2 if FAULT == "old-binary" else 0)
else:
    workload = json.loads(Path(sys.argv[-1]).read_text())
    log(event="ours", workload=workload, argv=sys.argv)
    requests = [
        request for phase in workload["phases"] for turns in phase["conversations"] for request in turns
    ]
    generated = sum(request["output_tokens"] for request in requests) - (FAULT == "ours-short")
    cost = {"seconds": 2.0, "computed_prompt_tokens": 7, "generated_tokens": generated}
    print(json.dumps(cost | {"backend": "mock"}))

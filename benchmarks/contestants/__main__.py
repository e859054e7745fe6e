"""One contestant's process: a line of JSON for each call, and one for each answer."""

import importlib
import json
import os
import sys

from nxgraph.cli.workloads import Workload

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # what a library prints must not pass for an answer

contestant = importlib.import_module(f"{__package__}.{sys.argv[1]}").Contestant(*json.loads(sys.argv[2]))
for line in sys.stdin:
    method, *arguments = json.loads(line)
    answer = (
        contestant.run(Workload(*arguments)) if method == "run" else getattr(contestant, method)(*arguments)
    )
    print(json.dumps(answer), file=answers, flush=True)

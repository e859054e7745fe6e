"""One contestant's process: a line of JSON for each job, and one for each sample."""

import importlib
import json
import os
import sys

from benchmarks.contestants import Contestant, Job

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # What a library prints must not pass for an answer.

module, model, options = sys.argv[1:]
make = importlib.import_module(f"{__package__}.{module}").Contestant
contestant: Contestant = make(model, **json.loads(options))
for line in sys.stdin:
    job, settings = json.loads(line)
    print(json.dumps(contestant.run(Job(*job), **settings)), file=answers, flush=True)

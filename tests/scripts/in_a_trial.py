"""python in_a_trial.py COMMAND...: runs it under the guard with no probe, and prints the level and the refusals."""

import json
import subprocess
import sys
import tempfile

from checkpoint_doctor.launch.guard.trials import Guard

with tempfile.TemporaryDirectory() as scratch:
    guard = Guard.strongest(scratch, allow_writes=True)
    runs = []
    # A second command starts from the files of the first.
    for command in json.loads(sys.argv[1]):
        with guard.trial(tempfile.mkdtemp(dir=scratch), command, f"{scratch}/kept", f"{scratch}/kept") as trial:
            options = {"env": trial.environment, "pass_fds": trial.descriptors, "capture_output": True, "text": True}
            done = subprocess.run(trial.command, **options)
        refusals = guard.judge(trial.plan, done.stderr, None)
        runs.append({"status": done.returncode, "stdout": done.stdout, "stderr": done.stderr, "refusals": refusals})
print(json.dumps({"level": guard.level, "runs": runs}))

"""Programs that would carry a trial's work out of the guard's reach, and the shell code that stops each."""

import os
import shlex
import shutil

from ...recording.guard_plan import GuardPlan

_NODE = "Start ckpt-doctor on the node itself"
_CONTAINER = "Install ckpt-doctor in the container, and start it there"
_JOB = "Put ckpt-doctor inside the job's script, before the training command"
_INSIDE = "Give ckpt-doctor the training command itself"
# What each starts is no child of ours. With each, the way to start us inside it.
LAUNCHERS = {
    "ssh": f"{_NODE}, as in `ssh HOST ckpt-doctor ...`",
    "pdsh": _NODE,
    "rsh": _NODE,
    "srun": "Put srun first, as in `srun ckpt-doctor ...`",
    "docker": f"{_CONTAINER}, as in `docker run IMAGE ckpt-doctor ...`",
    "docker-compose": _CONTAINER,
    "podman": _CONTAINER,
    "nerdctl": _CONTAINER,
    "kubectl": f"{_CONTAINER}, as in `kubectl exec POD -- ckpt-doctor ...`",
    "sbatch": _JOB,
    "salloc": _JOB,
    "qsub": _JOB,
    "bsub": _JOB,
    "systemd-run": _INSIDE,
    "tmux": _INSIDE,
    "screen": _INSIDE,
}
# They may download and list, and may not upload or delete.
STORAGE_CLIENTS = ("aws", "s5cmd", "s3cmd", "gsutil", "gcloud", "azcopy", "rclone")

# A store that is named after something to copy is a destination.
_CHANGES_A_STORE = """refuse=; copies=; has_source=
for word; do
    case "$word" in
        rm|rb|mb|mv|del|delete*|remove|purge|rmdir*|mkdir|move*|put|put-*|rcat|pipe|copy-object) refuse=$word;;
        cp|sync|rsync|copy|copyto|bisync) copies=1;;
        -) has_source=$copies;;
        -*) ;;
        *:*) if [ -n "$has_source" ]; then refuse=$word; fi
             case "$word" in http*) ;; *) has_source=$copies;; esac;;
        *\\**) has_source=$copies;;
        *) if [ -e "$word" ]; then has_source=$copies; fi;;
    esac
done
if [ -n "$refuse" ]; then
"""


def refusing_code(name: str, plan: GuardPlan) -> str:
    """Shell code that exits, unless the program may run with these arguments."""
    kind, target = ("launcher", name) if name in LAUNCHERS else ("upload", f'"{name} $refuse"')
    refusal = (
        f"printf '{kind}\\t%s\\0' {target} >> {shlex.quote(plan.refusals_path)}\n"
        f'echo "ckpt-doctor\'s guard refuses this use of {name} in a trial" >&2\n'
        "exit 126\n"
    )
    return refusal if name in LAUNCHERS else f"{_CHANGES_A_STORE}{refusal}fi\n"


def launcher_stand_ins(plan: GuardPlan) -> dict[str, str]:
    """For each launcher's real file, its shim. A view shows that in its place, to those who call it by its path."""
    found = {name: os.path.realpath(path) for name in LAUNCHERS if (path := shutil.which(name))}
    shims = {path: os.path.join(plan.folder, "bin", name) for name, path in found.items() if path.endswith(f"/{name}")}
    return {path: shim for path, shim in shims.items() if os.path.exists(shim)}

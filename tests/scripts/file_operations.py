"""python file_operations.py SEED FOLDER...: random changes to each folder's files, from Python and from a shell.

It prints whether each worked, and then what the folders hold.
"""

import json
import mmap
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

NAMES = ["a", "b", "c", "d", "d/a", "d/b", "d/e", "d/e/a", "f", "f/a", "link", "new", "new/a", "../outside/a"]


def append(path, _):
    with open(path, "a") as file:
        file.write("more")


def write_mapped(path, _):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:1] = b"!"


def touch(path, _):
    os.utime(path, (5, 5))


IN_PYTHON = [
    lambda path, text: Path(path).write_text(text),
    lambda path, _: os.remove(path),
    lambda path, _: os.mkdir(path),
    lambda path, _: os.rmdir(path),
    lambda path, _: os.truncate(path, 2),
    lambda path, _: os.chmod(path, 0o750),
    lambda path, _: shutil.rmtree(path),
    *(append, write_mapped, touch, os.rename, os.replace, os.symlink, shutil.copy2, shutil.move),
]
IN_A_SHELL = [
    *("echo {1} > {0}", "echo {1} >> {0}", "echo {1} | tee {0}", "rm {0}", "rm -r {0}", "mkdir -p {0}", "mv {0} {1}"),
    *("cp {0} {1}", "ln -sfn {0} {1}", "truncate -s 3 {0}", "chmod 755 {0}", "touch -d @7 {0}", "sed -i s/a/b/ {0}"),
]


def change(generator):
    first, second = generator.sample(NAMES, 2)
    if generator.random() < 0.5:
        line = generator.choice(IN_A_SHELL).format(first, second)
        return line, subprocess.run(line, shell=True, capture_output=True).returncode == 0
    number = generator.randrange(len(IN_PYTHON))
    try:
        IN_PYTHON[number](first, second)
    except (OSError, ValueError):
        return [number, first, second], False
    return [number, first, second], True


def describe(path):
    if path.is_symlink():
        return os.readlink(path)
    if path.is_dir():
        return {entry.name: describe(entry) for entry in sorted(path.iterdir())}
    status = path.stat()
    # Other times are those of the clock.
    return [path.read_text(), status.st_mode, status.st_mtime if status.st_mtime < 1000 else None]


def main(seed, *folders):
    generator, results = random.Random(int(seed)), []
    for folder in folders:
        os.chdir(f"{folder}/project")
        results.append([[change(generator) for _ in range(20)], describe(Path(folder))])
    print(json.dumps(results))


main(*sys.argv[1:])

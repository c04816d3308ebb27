"""The `ckpt-doctor` process: each command's options, runs, rules, wording and page. It imports no torch."""
